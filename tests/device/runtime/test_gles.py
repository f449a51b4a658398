"""What the OpenGL ES back end must get right beyond the conformance suite."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.backends.gles import egl, memory
from kernwright.backends.gles.answers import _ask_desktop
from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.description import VERSION
from kernwright.core.errors import BuildError, DeviceError, UnsupportedError
from kernwright.core.plan import Argument, Buffer, Launch, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.executor import Executor
from kernwright.tuner.measure.canaries import Guarded
from tests.back_ends import device_with, in_new_process

SHADER = """#version 310 es
layout(local_size_x = 1) in;
layout(std430, binding = 0) buffer block { int y[]; };
layout(location = 0) uniform int y_offset;
void main() { %s }
"""


@pytest.fixture
def gles():
    return device_with("gles")


@pytest.fixture
def llvmpipe(gles):
    if gles.name != "llvmpipe":
        pytest.skip("the limit is llvmpipe's")
    return gles


def plan_of(body, **changes):
    launch = Launch("by_hand", SHADER % body, (Argument("buffer", "y"), Argument("offset", "y")), (1, 1), (1, 1))
    return Plan((Buffer("y", "output", TensorSpec(1, "int32")),), (replace(launch, **changes),))


def result_of(device, plan, binaries=None):
    y = device.to_device(np.ones(1, np.int32))
    Executor(device, plan, binaries).run([y])
    return int(y.get()[0])


def doubled(x, **options):
    return ops.batch_norm(x, np.zeros(1, "f"), np.ones(1, "f"), np.full(1, 2, "f"), epsilon=0, **options)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 7), (5, 1001)])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_arrays_come_back_as_they_went(gles, monkeypatch, shape, dtype):
    monkeypatch.setattr(memory, "_STAGING_BYTES", 999)
    host = np.asarray(np.random.default_rng(0).integers(0, 200, shape[::-1])).astype(dtype).T
    array = gles.to_device(host)
    assert (array.shape, array.dtype) == (shape, np.dtype(dtype))
    np.testing.assert_array_equal(array.get(), host, strict=True)
    array.set(host + 1)
    np.testing.assert_array_equal(array.get(), host + 1, strict=True)


@pytest.mark.parametrize(
    ("value", "named"), [(np.ones((3, 2), "f"), "shape"), (np.ones((2, 3)), "dtype"), ("text", "numbers")]
)
def test_set_refuses_what_does_not_match_and_changes_nothing(gles, value, named):
    array = gles.to_device(np.zeros((2, 3), "f"))
    with pytest.raises(ValueError, match=named):
        array.set(value)
    assert not array.get().any()


def test_a_view_reads_and_writes_only_its_own_bytes(gles):
    host = np.arange(40, dtype=np.uint8)
    whole = gles.to_device(host)
    view = gles.view(whole, TensorSpec(5, np.uint8, [-3]), 21)
    assert view.get().tolist() == [21, 18, 15, 12, 9]
    view.set(np.full(5, 99, np.uint8))
    host[9:22:3] = 99
    assert whole.get().tolist() == host.tolist()


def test_launches_copies_and_uploads_keep_their_order(gles):
    y, copy = gles.to_device(np.zeros(1, np.int32)), gles.empty((1,), "int32")
    executor = Executor(gles, plan_of("y[y_offset] = 2 * y[y_offset] + 1;"))
    for _ in range(10):
        executor.run([y])
    gles.copy(copy, y)
    y.set(np.array([5], np.int32))
    executor.run([y])
    assert (copy.get()[0], y.get()[0]) == (1023, 11)


def test_threads_take_turns_on_one_array(gles):
    y, executor = gles.to_device(np.zeros(1, np.int32)), Executor(gles, plan_of("y[y_offset] += 1;"))
    with ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            executor.run([y])
            pool.submit(executor.run, [y]).result()
    assert y.get()[0] == 40


def test_several_threads_call_at_once(gles):
    def work(value):
        x = gles.to_device(np.full((1, 1, 8, 8), value, "f"))
        return [float(doubled(doubled(x)).get().mean()) for _ in range(15)]

    with ThreadPoolExecutor(4) as pool:
        others = pool.map(work, range(1, 9))
        assert [work(0), *others] == [[4.0 * value] * 15 for value in range(9)]


def test_what_another_thread_drops_is_deleted(gles):
    is_buffer = egl.Functions("gl", {"IsBuffer": "b u"}, gles.queue.gl._find).IsBuffer
    held = [gles.empty((1000,))]
    name = held[0].base_data.name
    assert gles.queue.run(lambda: is_buffer(name))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.clear).result()
    assert not gles.queue.run(lambda: is_buffer(name))


def test_spare_memory_is_reused_and_bounded(gles):
    pool = memory.Memory(gles.queue, immutable=False, spare_limit=4096)
    first = pool.allocate(1024, reusable=True).name
    assert pool.allocate(1024, reusable=True).name == first
    for size in range(512, 8192, 512):
        pool.allocate(size, reusable=True)
        gles.finish()
        assert sum(size * len(names) for size, names in pool._spare.items()) <= 4096


def test_a_kernel_does_not_keep_its_arrays_alive(gles):
    x = gles.to_device(np.ones((1, 1, 8, 8), "f"))
    doubled(x, out=x)
    gc.collect()
    gles.finish()
    del x
    assert len(gles.queue.garbage) == 1


def test_the_application_s_context_stays_current(gles):
    display, x = gles.queue.display, np.ones((1, 1, 8, 8), "f")
    theirs = display.new_context()
    assert display.make_current(theirs)
    try:
        display.gl.UseProgram(12345)  # Leaves an error, which is the application's to find.
        assert (doubled(x, device=gles) == 2).all()
        assert (display.egl.GetCurrentContext(), display.gl.GetError()) == (theirs.handle, 0x0501)
    finally:
        display.release()
        display.egl.DestroyContext(display.handle, theirs.handle)
    assert (doubled(x, device=gles) == 2).all()
    assert display.egl.GetCurrentContext() is None


def test_a_display_without_surfaceless_contexts_or_a_device_list_works(gles, monkeypatch):
    monkeypatch.setattr(egl, "_device_displays", lambda functions: [])
    ((position, display),) = egl.open_displays()
    display.surfaceless = False
    queue = Queue(display)
    assert (position, queue.run(lambda: queue.gl.GetString(0x1F02))[:9]) == (0, b"OpenGL ES")
    queue.leave_thread()


def test_desktop_opengl_can_be_asked_beside_ours(gles):
    with ThreadPoolExecutor(1) as pool:
        version = pool.submit(_ask_desktop, gles.queue.display, [VERSION]).result().text(VERSION)
    if not version:
        pytest.skip("the driver has no desktop OpenGL")
    assert version[:1].isdigit()
    assert result_of(gles, plan_of("y[0] = 7;")) == 7


def test_a_binary_replaces_the_source_and_a_bad_one_is_replaced(gles):
    if not gles._description.has_binaries:
        pytest.skip("the driver offers no binaries")
    plan, other, binaries = plan_of("y[y_offset] = 41;"), plan_of("y[y_offset] = 42;"), {}
    assert result_of(gles, plan, binaries) == 41
    (binary,) = binaries.values()
    assert binary[:4] == b"\x01\0\0\0"
    key = gles.binary_key(other.launches[0])
    assert result_of(gles, other, {key: binary}) == 41
    for bad in (
        b"\x01",
        b"\x02" + binary[1:],
        binary[:4] + bytes(len(binary) - 4),
        binary[:8] + bytes(len(binary) - 8),
    ):
        gles._programs.clear()
        binaries = {key: bad}
        assert result_of(gles, other, binaries) == 42
        assert binaries[key] != bad


def test_failures_are_reported_and_leave_the_device_working(gles):
    with pytest.raises(BuildError, match=r"(?s)by_hand does not build.*nonsense"):
        Executor(gles, plan_of("nonsense = 1;"))
    with pytest.raises(UnsupportedError, match="OpenCL C"):
        Executor(gles, plan_of("", local=None))
    with pytest.raises(UnsupportedError, match="groups along one axis"):
        Executor(gles, plan_of("", grid=(1, gles.info.max_groups + 1)))
    with pytest.raises(UnsupportedError, match="too large"):
        gles.empty((gles.info.max_buffer,))
    with pytest.raises(DeviceError, match="GL_INVALID_VALUE"):
        gles.queue.run(lambda: gles.queue.gl.UseProgram(12345))
    assert result_of(gles, plan_of("y[0] = 7;")) == 7


def test_the_largest_tensor_fits_between_canaries(llvmpipe):
    guarded = Guarded(llvmpipe, TensorSpec(llvmpipe.info.max_buffer // 4, "int32"))
    last = guarded.spec.size - 1
    Executor(llvmpipe, plan_of(f"y[y_offset] = 3; y[y_offset + {last}] = 4;")).run([guarded.array])
    ends = llvmpipe.view(guarded.array, TensorSpec(2, "int32", [last]), 0)
    assert (ends.get().tolist(), guarded.damage(thorough=False)) == ([3, 4], None)


def test_more_groups_than_one_axis_holds(llvmpipe):
    x = np.arange(65537 * 32, dtype="f").reshape(1, 1, 65537, 32)
    tensors = x, np.ones(1, "f"), np.ones(1, "f")
    config = {"vector_width": 1, "rows": 1, "columns": 1, "local_size": 32}
    kernel = kernwright.prepare(kernwright.describe(ops.batch_norm, *tensors, epsilon=0), llvmpipe, config)
    assert kernel._plan.launches[0].grid[1] == 2
    np.testing.assert_array_equal(kernel(*tensors), x - 1)


@pytest.mark.parametrize(("outer", "inner"), [(1, 65532), (1, 65536), (978, 65), (979, 65)])
def test_the_loop_limit_is_the_driver_s(llvmpipe, outer, inner):
    loops = f"for (int i = 0; i < {outer}; i++) for (int j = 0; j < {inner}; j++) sum += y[sum >> 30];"
    finished = result_of(llvmpipe, plan_of(f"int sum = 0; {loops} y[0] = sum;")) == outer * inner
    assert finished == (outer + 1 + outer * (inner + 1) <= llvmpipe.info.max_loop_steps)


@pytest.mark.parametrize("depth", [65000, 2_000_000])
def test_a_product_is_split_where_the_driver_would_end_its_loop(llvmpipe, depth):
    assert ops.gemm(np.ones((1, depth), "f"), np.ones((depth, 1), "f"), device=llvmpipe)[0, 0] == depth


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(("activation", "expected"), [("relu", [0, np.inf, 8]), ("relu6", [0, 6, 6])])
def test_clamps_keep_a_nan(gles, width, activation, expected):
    x = np.array([np.nan, -np.inf, np.inf, 4], "f").reshape(1, 1, 1, 4)
    got = [doubled(part, activation=activation, device=gles) for part in np.split(x, 4 // width, axis=3)]
    np.testing.assert_array_equal(np.ravel(got), [np.nan, *expected])


def test_tuning_leaves_a_record_for_this_device(gles):
    x = np.arange(256, dtype="f").reshape(1, 4, 8, 8)
    problem = kernwright.describe(ops.lrn, x)
    result = kernwright.tune(problem, gles, trials=3)
    assert [trial.status for trial in result.trials] == ["ok"] * 3
    kernel = kernwright.prepare(problem, "gles", strict=True)
    assert (kernel.config, next(iter(kernel.sources.values()))[:15]) == (result.config, "#version 310 es")


def test_first_use_from_a_thread_is_silent_and_a_fork_is_refused(gles):
    code = """
        import os, threading, warnings, kernwright
        warnings.simplefilter("ignore", DeprecationWarning)
        made = []
        thread = threading.Thread(target=lambda: made.append(kernwright.get_device().to_device([1.5])))
        thread.start()
        thread.join()
        print(made[0].get(), flush=True)
        if not os.fork():
            try:
                made[0].get()
            except kernwright.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert in_new_process(code, KERNWRIGHT_DEVICE="gles").startswith("[1.5]\nthis process was forked")


@pytest.mark.parametrize("order", ["'gles', 'opencl'", "'opencl', 'gles'"])
def test_both_back_ends_compile_in_one_process(gles, order):
    device_with("opencl")
    code = f"""
        import numpy, kernwright.ops
        for api in ({order}):
            print(kernwright.ops.interleave4x4(numpy.eye(4, dtype="f"), device=api).sum())
    """
    assert in_new_process(code) == "4.0\n4.0\n"


@pytest.mark.parametrize(
    "removal",
    [
        "sys.modules['OpenGL'] = None",
        "import OpenGL.platform.ctypesloader as loader; loader.loadLibrary = lambda *a, **k: ctypes.CDLL('absent')",
    ],
)
def test_without_the_libraries_asking_says_what_to_install(gles, removal):
    code = f"""
        import ctypes, sys, kernwright
        {removal}
        try:
            kernwright.get_device("gles")
        except kernwright.KernwrightError as error:
            print(error)
    """
    assert "pip install 'kernwright[gles]'" in in_new_process(code)
