"""The process in which candidates run, so that one that crashes or hangs takes nothing else with it.

It reads (method, arguments) from standard input, calls that on a Harness, and writes back (status, value).
"""

import functools
import os
import pickle
import queue
import sys
import threading
import traceback
from operator import attrgetter
from typing import IO, Any

from kernwright.backends.device import Address, AgentCrashError, LinkLostError
from kernwright.backends.discovery import at_address, back_end
from kernwright.core.errors import BuildError, KernwrightError
from kernwright.tuner.measure.harness import Harness


def serve(address: Address) -> None:
    if sys.platform != "win32":
        import resource

        # Crashes are expected here, and a core file of each would be slow and large.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A kernel's printf, or a talkative driver, must not get into the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests), daemon=True).start()
    # The first request opens the device, and so is told why that failed.
    harness = functools.cache(lambda: Harness(at_address(address)))
    driver_errors = back_end(address.api).DRIVER_ERRORS
    while True:
        method, arguments = requests.get()
        try:
            reply = "ok", attrgetter(method)(harness())(*arguments)
        except LinkLostError as error:
            reply = "lost", str(error)
        except AgentCrashError as error:
            reply = "crashed", str(error)
        except BuildError as error:
            reply = "build_failed", str(error)
        except (KernwrightError, MemoryError, *driver_errors) as error:
            reply = "launch_failed", str(error) or type(error).__name__
        pickle.dump(reply, replies)
        replies.flush()


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    """Ends the process when the tuner goes away, even while a kernel is hanging."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(Address.from_json(sys.argv[1]))
