"""What one process leaves for the next, and what a process meets when it starts."""

import os
import sys

import numpy as np
import pytest

import kernwright
from kernwright.store.binaries import BinaryCache
from tests.calls import assert_right, python, sample

CALL = """
    import sys
    import numpy as np
    import kernwright
    from kernwright.backends.opencl.device import OpenCLDevice

    builds, build = [], OpenCLDevice._from_source
    OpenCLDevice._from_source = lambda *arguments: builds.append(1) or build(*arguments)
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
    assert kernwright.ops.reorg(x, stride=2).ravel().tolist() == [0, 1, 2, 3]
    print(len(builds), kernwright.prepare(kernwright.describe("reorg", x, stride=2)).origin, "optuna" in sys.modules)
"""


def test_importing_loads_no_heavy_library():
    loaded = python("import sys, kernwright; print(*sys.modules)").split()
    assert not {"pyopencl", "optuna", "dask", "distributed", "OpenGL", "matplotlib", "rich"} & set(loaded)


def test_a_second_process_compiles_nothing_and_loads_no_optuna(opencl):
    kernwright.tune(kernwright.describe("reorg", np.zeros((1, 1, 2, 2), np.float32), stride=2), trials=1)
    assert python(CALL) == "0 tuned False"


def test_damaged_binaries_are_built_again(opencl, home):
    assert python(CALL) == "1 default False"
    (binary,) = (home / "cache").glob("*.bin")
    binary.write_bytes(binary.read_bytes()[:-100])
    assert python(CALL) == "1 default False"
    # As after a change of driver that left its version as it was.
    BinaryCache(binary.parent)[binary.stem] = b"intact, and of no use to this driver"
    assert python(CALL) == "1 default False"
    assert python(CALL) == "0 default False"


def test_a_home_that_cannot_be_written_costs_only_time(device, tmp_path, monkeypatch):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNWRIGHT_HOME", str(tmp_path / "file" / "home"))
    operator, tensors, params = sample("reorg")
    assert_right(operator(*tensors, **params), operator, tensors, params)


def test_a_process_may_end_with_work_under_way(opencl):
    code = """
        import numpy as np, kernwright
        x = kernwright.get_device().to_device(np.ones((1, 16, 128, 128), np.float32))
        print(len([kernwright.ops.reorg(x, stride=2) for _ in range(200)]))
    """
    assert python(code) == "200"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_after_first_use_gets_an_error_and_does_not_hang(opencl):
    code = """
        import os, signal, numpy as np, kernwright
        host = np.ones((1, 1, 2, 2), np.float32)
        x = kernwright.get_device().to_device(host)
        y = kernwright.ops.reorg(x, stride=2)
        kernwright.ops.reorg(x, stride=2, out=y).get()
        if os.fork() == 0:
            signal.alarm(30)
            for given, out in ((x, y), (host, None)):
                try:
                    kernwright.ops.reorg(given, stride=2, out=out)
                except kernwright.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        print(kernwright.ops.reorg(host, stride=2).sum())
    """
    *errors, in_parent = python(code).splitlines()
    assert ["spawn" in error for error in errors] == [True, True]
    assert in_parent == "4.0"


def test_every_back_end_opens_where_there_is_no_fork():
    code = """
        import os, numpy as np, pyopencl, concurrent.futures.thread, kernwright
        del os.fork, os.register_at_fork
        from kernwright.backends.discovery import _devices_of
        devices = [device for api in ("opencl", "gles", "vulkan") for device in _devices_of(api)]
        print({float(device.to_device(np.ones(1, "f4")).get()[0]) for device in devices})
    """
    assert python(code) == "{1.0}"


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is Linux's")
def test_without_a_device_the_error_says_how_to_get_one(tmp_path):
    code = """
        import sys, numpy as np, pyopencl, kernwright
        pyopencl.get_platforms = list
        sys.modules["OpenGL"] = None
        try:
            kernwright.ops.lrn(np.ones((1, 1, 1, 1), np.float32))
        except kernwright.DeviceError as error:
            print(kernwright.devices(), error)
    """
    message = python(code, VK_ICD_FILENAMES=tmp_path / "none.json", VK_DRIVER_FILES=tmp_path / "none.json")
    assert message.startswith("[] No working device")
    assert "pocl" in message
