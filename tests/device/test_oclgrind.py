"""A sample of the conformance suite on a simulator that sees every stray access, misalignment and race."""

import shutil
from pathlib import Path

import pytest

from kernwright.operators import ALL_OPERATORS
from tests.calls import python

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")


def simulated(code, log, **variables):
    """What the code printed, and Oclgrind's log. Its exit status is 0 whatever it finds."""
    # Oclgrind gets some optimised code wrong, and without the optimiser it sees every access as it was written.
    wrapper = (
        "oclgrind",
        "--data-races",
        "--build-options",
        "-cl-opt-disable",
        "--local-mem-size",
        "49152",
        "--log",
        log,
    )
    printed = python(code, *wrapper, PYOPENCL_NO_CACHE="1", KERNWRIGHT_DEVICE="oclgrind", **variables)
    return printed, log.read_text()


@pytest.mark.parametrize(
    "depth", [pytest.param(0.1, marks=pytest.mark.thorough), pytest.param(10, marks=pytest.mark.slow)]
)
def test_the_operators_leave_the_log_empty(tmp_path, depth):
    suite = Path(__file__).with_name("test_conformance.py")
    arguments = [
        f"{suite}::test_the_device_s_own_kernels",
        f"{suite}::test_every_algorithm",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 't'}",
    ]
    code = f"import pytest, sys; sys.exit(pytest.main({arguments!r}))"
    printed, log = simulated(code, tmp_path / "log", KERNWRIGHT_TEST_DEPTH=str(depth))
    assert f"{2 * len(ALL_OPERATORS)} passed" in printed
    assert log == ""


@pytest.mark.thorough
def test_tensor_core_kernels_with_their_instructions_emulated(tmp_path):
    code = """
        from dataclasses import replace

        import kernwright
        from kernwright.operators import ALL_OPERATORS
        from kernwright.tuner.measure.fixture import Fixture
        from kernwright.tuner.measure.verifier import Verifier
        from tests.examples import each_algorithm
        from tests.ptx_emulation import emulated

        device = kernwright.get_device()
        info = replace(device.info, features=(*device.info.features, "ptx_mma"), local_memory=32 << 10)
        for name in ("gemm", "conv2d"):
            for variants, config in each_algorithm(ALL_OPERATORS[name], info, 2):
                if config["algorithm"] == "tensor_cores":
                    verifier = Verifier(device, Fixture.of(variants.problem), misaligned=True)
                    print(verifier.fault(*verifier.load(emulated(variants.plan(config)))))
    """
    printed, log = simulated(code, tmp_path / "log")
    assert set(printed.split("\n")) == {"None"}
    assert log == ""


@pytest.mark.parametrize(
    "name", [pytest.param("even window", marks=pytest.mark.thorough), pytest.param("", marks=pytest.mark.slow)]
)
def test_fused_blocks_with_their_instructions_emulated(tmp_path, name):
    test = f"{Path(__file__).with_name('test_block_tensor_cores.py')}::test_blocks_give_the_right_results"
    arguments = [
        f"{test}[{name}]" if name else test,
        "-q",
        "--slow",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 't'}",
    ]
    printed, log = simulated(f"import pytest, sys; sys.exit(pytest.main({arguments!r}))", tmp_path / "log")
    assert "passed" in printed and "skipped" not in printed
    assert log == ""


@pytest.mark.thorough
def test_short_rows_of_halves_are_read_within_their_tensor(tmp_path):
    """A CPU's kernel reads more of them than it needs. Only the simulator would see it leave the buffer."""
    code = """
        import numpy as np

        import kernwright
        from kernwright.algorithms.variants import Variants
        from kernwright.runtime.executor import Executor
        from tests.examples import CPU

        device = kernwright.get_device()
        for shape in (1, 2, 7, 7), (1, 1, 1, 7), (2, 1, 5, 3):
            tensors = np.ones(shape, "f2"), np.ones((shape[1], 1, 1, 1), "f2")
            variants = Variants(kernwright.describe("depthwise_conv2d", *tensors), CPU)
            arrays = [*map(device.upload, (*tensors, np.zeros(shape, "f2")))]
            Executor(device, variants.plan(variants.default)).run(arrays)
            print(arrays[-1].get().min())
    """
    printed, log = simulated(code, tmp_path / "log")
    assert (printed.split(), log) == (["1.0"] * 3, "")


def test_the_log_shows_an_overrun(tmp_path):
    code = """
        import kernwright
        from kernwright.runtime.executor import Executor

        device = kernwright.get_device()
        plan = kernwright.prepare(kernwright.describe("lrn", kernwright.TensorSpec((1, 4, 4, 4))))._plan
        Executor(device, plan).run([device.empty(64), device.empty(60)])
        device.finish()
    """
    assert "Invalid write" in simulated(code, tmp_path / "log")[1]
