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
#: If no call comes to take held ones along, they go by themselves after this time.
_HOLD_SECONDS = 0.001


class Batcher:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._most_work = _WATCHDOG_SHARE * submission_limit(queue.description.info)
        self._held_work = 0.0
        #: Those of the latest submissions, from the oldest.
        self._fences: collections.deque[int] = collections.deque()
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._alarm_is_set = False
        threading.Thread(target=self._submit_leftovers, name="kernwright-vulkan", daemon=True).start()

    def start(self, commands: Sequence[int], work: float) -> None:
        """Submits a call, now or soon. `work` is in operations, and infinite if unknown. Hold the queue's lock."""
        queue, fences = self.queue, self._fences
        queue.check()
        if len(fences) == _IN_FLIGHT and queue.has_passed(fences[0]):
            queue.release_fence(fences.popleft())
        self._held_work = work + (self._held_work if queue.held else 0)
        if len(fences) < _IN_FLIGHT:
            queue.submit(commands, fence := queue.new_fence())
            fences.append(fence)
        elif self._held_work < self._most_work and len(queue.held) + len(commands) < _MOST_COMMANDS:
            self._hold(commands)
        else:
            queue.submit(commands)

    def _hold(self, commands: Sequence[int]) -> None:
        if not self._alarm_is_set:
            self._alarm.put(None)
            self._alarm_is_set = True
        self.queue.held += commands

    def _submit_leftovers(self) -> None:
        """Lets the device go on while the program does something else."""
        queue = self.queue
        while True:
            self._alarm.get()
            time.sleep(_HOLD_SECONDS)
            # What the driver refuses stays held, so the program's next wait meets the error.
            with queue.lock, contextlib.suppress(DeviceError):
                self._alarm_is_set = False
                if queue.held:
                    queue.submit(())
