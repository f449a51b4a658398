"""Calls that are held back while a Vulkan device is busy must still all run, once each and in order."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import TensorSpec
from kernwright.algorithms.variants import Variants
from kernwright.backends.vulkan import batching
from kernwright.backends.vulkan.functions import VulkanError
from kernwright.core.errors import DeviceError
from kernwright.runtime.executor import Executor
from tests.back_ends import device_with, in_new_process
from tests.vulkan_plans import launch, opened_again, plan_of


class Busy:
    """A device that never seems to catch up. A watchdog would allow it 1e5 operations in a submission."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(batching, "submission_limit", lambda device: 1e5)
        self.device = opened_again(device_with("vulkan"))
        queue, batcher = self.device.queue, self.device._batcher
        self.y = self.number(0)
        has_passed, self._submit = queue.has_passed, queue.vk.QueueSubmit
        queue.has_passed = lambda fence: fence not in batcher._fences and has_passed(fence)
        queue.vk.QueueSubmit = self.submit
        #: The command buffers in each submission.
        self.sizes, self.submitted, self.refuses = [], threading.Semaphore(0), False

    def submit(self, queue, count, batch, fence):
        self.submitted.release()
        if self.refuses:
            raise VulkanError("the host is out of memory", -1)
        self.sizes.append(count and batch._obj.commandBufferCount)
        return self._submit(queue, count, batch, fence)

    def number(self, value):
        return self.device.to_device(np.array([value], np.int32))

    def run(self, calls, work=1):
        """Each call adds one to y. It returns the sizes of the submissions so far."""
        executor = Executor(self.device, plan_of(replace(launch("y[y_offset] + 1"), work=work)))
        x = self.device.empty((1,), "int32")
        # The lock keeps leftovers from being submitted in between.
        with self.device.queue.lock:
            for _ in range(calls):
                executor.run([x, self.y])
            return self.sizes[:]


@pytest.fixture
def busy(monkeypatch):
    return Busy(monkeypatch)


@pytest.mark.parametrize(
    ("calls", "work", "sizes"),
    [
        (70, 1, [1, 1, 32, 32]),
        (9, 400, [1, 1, 3, 3]),
        (4, 1e5, [1, 1, 1, 1]),
        pytest.param(4, 0, [1, 1, 1, 1], id="unknown work"),
    ],
)
def test_only_short_calls_share_a_submission(busy, calls, work, sizes):
    assert busy.run(calls, work) == sizes
    assert busy.y.get()[0] == calls


def test_an_idle_device_gets_each_call_at_once(monkeypatch):
    monkeypatch.setattr(batching, "_GATHERING_SECONDS", 0)
    device = opened_again(device_with("vulkan"))
    kernel = kernwright.prepare(kernwright.describe("softmax", TensorSpec((2, 8))), device)
    x = device.to_device(np.ones((2, 8), "f"))
    for _ in range(5):
        kernel(x)
        assert not device.queue.held
        device.finish()


def test_the_launches_of_a_call_share_its_work():
    problem = kernwright.describe("gemm", TensorSpec((64, 512)), kernwright.constant(np.ones((512, 64), "f")))
    variants = Variants(problem, device_with("vulkan").info)
    for config in variants.starting_points():
        launches = variants.plan(variants.completed(config)).launches
        assert [own.work > 0 for own in launches] == [not own.once for own in launches]
        assert sum(own.work for own in launches) == pytest.approx(problem.op.work(problem))


def test_a_launch_that_asks_for_it_ends_a_submission(busy):
    short = replace(launch("y[y_offset] + 1"), work=1)
    executor = Executor(busy.device, plan_of(*[replace(short, flush=True)] * 3))
    with busy.device.queue.lock:
        busy.run(3)
        executor.run([busy.device.empty((1,), "int32"), busy.y])
        assert busy.sizes == [1, 1, 2, 1, 1]


def test_held_calls_start_though_nobody_waits(busy):
    for _ in range(2):
        busy.run(5)
        while busy.device.queue.held:
            assert busy.submitted.acquire(timeout=60)
    with busy.device.queue.lock:
        assert busy.sizes == [1, 1, 3, 5]


def test_a_refused_submission_loses_no_held_call(busy):
    with busy.device.queue.lock:
        busy.run(5)
        busy.refuses = True
    for _ in range(3):
        assert busy.submitted.acquire(timeout=60)
    with pytest.raises(DeviceError, match="out of memory"):
        busy.device.finish()
    busy.refuses = False
    assert busy.y.get()[0] == 5


def test_held_calls_keep_their_order_and_their_recordings(busy):
    """There are more sets of arguments than recordings are kept, and uploads come in between."""
    executor = Executor(busy.device, plan_of(replace(launch("(3 * y[y_offset] + x[x_offset]) % 1009"), work=1)))
    numbers, expected = [busy.number(value) for value in range(100)], 0
    with busy.device.queue.lock:
        for value in [*range(100)] * 3:
            executor.run([numbers[value], busy.y])
            expected = (3 * expected + value) % 1009
            if value % 40 == 39:
                numbers[value].set(np.array([-1], np.int32))
                numbers[value] = busy.number(value)
    assert (busy.y.get()[0], max(busy.sizes) > 1) == (expected, True)


def test_a_program_may_end_with_calls_held():
    device_with("vulkan")
    code = """
        import numpy as np, kernwright
        from kernwright.backends.vulkan import batching
        batching._GATHERING_SECONDS = batching._LOOK_SECONDS = 1000
        device = kernwright.get_device("vulkan")
        x = device.to_device(np.ones((64, 4096), "f"))
        for _ in range(10):
            y = kernwright.ops.softmax(x)
        assert device.queue.held
        print(y.shape)
    """
    assert in_new_process(code) == "(64, 4096)\n"
