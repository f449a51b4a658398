"""What the Vulkan back end must get right beyond the conformance suite."""

import ctypes
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.backends.vulkan import recording, transfers
from kernwright.backends.vulkan.functions import DEVICE_LOST
from kernwright.core.errors import BuildError, DeviceError
from kernwright.core.plan import Buffer
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.executor import Executor
from kernwright.runtime.network_executor import NetworkExecutor
from tests.back_ends import device_with, in_new_process
from tests.vulkan_plans import ONE, launch, opened_again, plan_of


@pytest.fixture
def vulkan():
    return device_with("vulkan")


@pytest.fixture
def own(vulkan):
    return opened_again(vulkan)


def result_of(device, plan, binaries=None):
    x, y = (device.to_device(np.array([value], np.int32)) for value in (3, 0))
    Executor(device, plan, binaries).run([x, y])
    return int(y.get()[0])


def branching(device):
    """y = (x + 1) + 2 * x + 1, by way of three parts of one buffer. Only the first two launches are independent."""
    parts = [Buffer(name, "view", ONE, base="all", start=256 * at) for at, name in enumerate("abc")]
    launches = (
        launch("x[x_offset] + 1", "x", "a"),
        launch("2 * x[x_offset]", "x", "b"),
        launch("y[y_offset] + x[x_offset]", "a", "b"),
        launch("x[x_offset] + 1", "b", "c"),
        launch("x[x_offset]", "c", "y"),
    )
    return NetworkExecutor(
        device, plan_of(*launches, more=(Buffer("all", "scratch", TensorSpec(768, "u8")), *parts)), {}
    )


def calls_to(monkeypatch, device, name):
    made, function = [], getattr(device.queue.vk, name)
    monkeypatch.setattr(device.queue.vk, name, lambda *arguments: (made.append(arguments), function(*arguments))[1])
    return made


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), (5, 1001)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_arrays_come_back_as_they_went(own, monkeypatch, shape, dtype):
    monkeypatch.setattr(transfers, "_SIZES", (64, 999))
    host = np.asarray(np.random.default_rng(0).integers(0, 200, shape[::-1])).astype(dtype).T
    array = own.to_device(host)
    np.testing.assert_array_equal(array.get(), host, strict=True)
    array.set(host + 1)
    np.testing.assert_array_equal(array.get(), host + 1, strict=True)


def test_a_network_is_recorded_once_and_submitted_whole(vulkan, monkeypatch):
    network, x, y = branching(vulkan), vulkan.to_device(np.array([5], np.int32)), vulkan.empty((1,), "int32")
    dispatches, submissions = (calls_to(monkeypatch, vulkan, name) for name in ("CmdDispatch", "QueueSubmit"))
    for _ in range(4):
        network.run([x, y])
    assert (len(dispatches), sum(count for _, count, *_ in submissions)) == (5, 4)
    network.run([y, other := vulkan.empty((1,), "int32")])
    assert (len(dispatches), y.get()[0], other.get()[0]) == (8, 17, 53)
    assert recording.needs_barrier(own.step for own in network._steps) == [False, False, True, True, True]


def test_the_validation_layers_hear_of_a_missing_barrier(own, monkeypatch):
    if not hasattr(own._instance, "_callback"):
        pytest.skip("the validation layers are off")
    monkeypatch.setattr(recording, "needs_barrier", lambda steps: [False] * len(steps))
    with pytest.raises(DeviceError, match="SYNC-HAZARD"):
        result_of(own, plan_of(launch("x[x_offset]"), launch("x[x_offset] + 1", "y", "x")))


def test_many_arrays_share_an_allocation_and_freed_memory_is_used_again(own, monkeypatch):
    allocations = calls_to(monkeypatch, own, "AllocateMemory")
    for _ in range(5):
        arrays = [own.empty((size,)) for size in range(1, 2000)]
        spans = sorted((array.base_data.start, array.base_data.start + array.nbytes) for array in arrays)
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
        del arrays
    assert not allocations


def test_a_kernel_does_not_keep_its_arrays_alive(own):
    x = own.to_device(np.ones((8, 8), "f"))
    ops.interleave4x4(x)
    start = x.base_data.start
    del x
    gc.collect()
    assert own.empty((8, 8)).base_data.start == start


def test_threads_keep_their_work_in_order(vulkan, switch_often):
    executor = Executor(vulkan, plan_of(launch("y[y_offset] + x[x_offset]")))

    def work(value):
        x, y = (vulkan.to_device(np.array([start], np.int32)) for start in (value, 0))
        for _ in range(20):
            executor.run([x, y])
        return y.get()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == list(range(0, 160, 20))


def test_a_stored_pipeline_needs_no_compiler_and_a_damaged_one_is_replaced(own, monkeypatch):
    plan, binaries = plan_of(launch("x[x_offset] + 38")), {}
    assert result_of(own, plan, binaries) == 41
    [(key, binary)] = binaries.items()
    for bad in (binary[:9], binary[:-1] + bytes([binary[-1] ^ 1]), b"\x02" + binary[1:]):
        own._pipelines.clear()
        assert (result_of(own, plan, stored := {key: bad}), stored[key] != bad) == (41, True)
    own._pipelines.clear()
    monkeypatch.setattr(own._compiler, "program", "absent")
    assert result_of(own, plan, binaries) == 41


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 7", "= nonsense", "nonsense"),
        ("binding = 1", "binding = 2", "bindings 0 to 1"),
        ("void main() {", "shared int all[99999]; void main() { all[x[0]] = 1;", "shared memory"),
        ("local_size_x = 1", "local_size_x = 2", "declares the local size"),
    ],
)
def test_a_bad_shader_is_refused_before_the_driver_can_crash_on_it(vulkan, old, new, message):
    good = launch("7")
    with pytest.raises(BuildError, match=message):
        Executor(vulkan, plan_of(replace(good, source=good.source.replace(old, new))))
    assert result_of(vulkan, plan_of(good)) == 7


def test_a_lost_device_is_an_error_from_then_on(own):
    x, vk = own.to_device(np.ones(3, "f")), own.queue.vk
    own.finish()
    lost = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: DEVICE_LOST)
    vk._find = lambda name: ctypes.cast(lost, ctypes.c_void_p).value
    del vk.WaitForFences
    for use in (own.finish, x.get, lambda: own.empty((3,))):
        with pytest.raises(DeviceError, match="was lost"):
            use()


def test_tuning_leaves_a_record_for_this_device(vulkan):
    problem = kernwright.describe(ops.lrn, np.zeros((1, 4, 8, 8), "f"))
    result = kernwright.tune(problem, vulkan, trials=2)
    assert [trial.status for trial in result.trials] == ["ok"] * 2
    kernel = kernwright.prepare(problem, "vulkan", strict=True)
    assert (kernel.config, next(iter(kernel.sources.values()))[:12]) == (result.config, "#version 450")


@pytest.mark.parametrize(
    ("removal", "package"),
    [
        ("instance._LOADERS[sys.platform] = 'absent'", "libvulkan1"),
        ("os.environ.update(VK_DRIVER_FILES='absent', VK_ICD_FILENAMES='absent')", "mesa-vulkan-drivers"),
        ("os.environ['KERNWRIGHT_GLSLANG'] = 'absent'", "glslang-tools"),
    ],
)
def test_asking_without_a_part_says_what_to_install(vulkan, removal, package):
    code = f"""
        import os, sys, kernwright
        from kernwright.backends.vulkan import instance
        {removal}
        try:
            kernwright.get_device("vulkan")
        except kernwright.KernwrightError as error:
            print(error)
    """
    assert f"apt-get install {package}" in in_new_process(code)


def test_a_call_that_is_interrupted_while_it_records_harms_no_later_one(own, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own.queue.vk, "CmdDispatch", interrupt)
        result_of(own, plan_of(launch("1")))
    gc.collect()
    own.finish()
    assert [result_of(own, plan_of(launch(f"x[x_offset] + {more}"))) for more in range(2)] == [3, 4]
