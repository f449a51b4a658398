import signal
import subprocess
import sys

import pytest

import kernwright

INTERRUPTED = """
import runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, given: event == "import" and given[0] == "{}" and signal.raise_signal(signal.SIGINT))
sys.argv[1:] = ["ops"]
runpy.run_module("kernwright", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["numpy", "click", "rich"])
def test_ctrl_c_while_a_library_loads_prints_no_traceback(module):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED.format(module)], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) in ((-signal.SIGINT, ""), (1, "Aborted!"))


def test_every_public_name_loads():
    assert all(getattr(kernwright, name) and name in dir(kernwright) for name in kernwright.__all__)
