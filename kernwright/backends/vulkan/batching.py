"""Joins short calls into one submission while the device is busy.

A submission costs NVIDIA's GPUs some 4 µs more than a barrier does, however many command buffers it has.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

from kernwright.backends.vulkan.queue import Queue
from kernwright.codegen.watchdog import submission_limit
from kernwright.core.errors import DeviceError

#: One submission runs and one waits behind it, so the device has work until the host sees that the first has ended.
_IN_FLIGHT = 2
#: A batch ends at so many command buffers, or at this share of the work that a watchdog allows. More would gain little.
_MOST_COMMANDS, _WATCHDOG_SHARE = 32, 0.01
#: A submission with a fence costs the host as much as the rest of a call, so tiny calls share one for this long.
_GATHERING_SECONDS = 20e-6
#: How often a thread looks for held calls that no later one has taken along. Each look interrupts the program.
_LOOK_SECONDS = 0.002
#: Waking that thread can cost a call 0.1 ms, so it stays awake for this many looks.
_LOOKS = 25


class Batcher:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._most_work = _WATCHDOG_SHARE * submission_limit(queue.description.info)
        self._held_work = self._gathers_until = 0.0
        #: Those of the latest submissions, from the oldest.
        self._fences: collections.deque[int] = collections.deque()
        #: Not an Event, whose lock Ctrl-C can leave taken.
        self._alarm: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._watch, name="kernwright-vulkan", daemon=True).start()

    def start(self, commands: Sequence[int], work: float) -> None:
        """Submits a call, now or soon. `work` is in operations, and infinite if unknown. Hold the queue's lock."""
        queue = self.queue
        queue.check()
        self._held_work = work + (self._held_work if queue.held else 0)
        if self._held_work >= self._most_work or len(queue.held) + len(commands) >= _MOST_COMMANDS:
            queue.submit(commands)
        elif self._is_busy():
            queue.held += commands
            if self._alarm.empty():
                self._alarm.put(None)
        else:
            queue.submit(commands, fence := queue.new_fence())
            self._fences.append(fence)
            self._gathers_until = time.perf_counter() + _GATHERING_SECONDS

    def _is_busy(self) -> bool:
        queue, fences = self.queue, self._fences
        if len(fences) == _IN_FLIGHT and time.perf_counter() > self._gathers_until and queue.has_passed(fences[0]):
            queue.release_fence(fences.popleft())
        return len(fences) == _IN_FLIGHT

    def _watch(self) -> None:
        """Lets the device go on while the program does something else."""
        while True:
            self._alarm.get()
            for _ in range(_LOOKS):
                held = self.queue.held
                time.sleep(_LOOK_SECONDS)
                if held and held is self.queue.held:
                    # What the driver refuses stays held, so the program's next wait meets the error.
                    with contextlib.suppress(DeviceError):
                        self.queue.flush()
