"""What sampled conformance does not reach: wild coordinates, fused epilogues, long sequences and small devices."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, describe
from kernwright.algorithms.variants import Variants
from kernwright.core.epilogue import RESULT
from kernwright.core.expression import apply, load
from kernwright.operators import ALL_OPERATORS
from kernwright.operators.common.phases import phases_along
from kernwright.operators.common.windows import Window
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.device.test_oclgrind import simulated
from tests.examples import GLES, GPU, as_gpu


@pytest.fixture(
    params=[pytest.param("opencl", marks=pytest.mark.slow), "gles", pytest.param("vulkan", marks=pytest.mark.slow)]
)
def device(request):
    return device_with(request.param)


def checked_plan(device, problem, info=None, fixture=None, **knobs):
    variants = Variants(problem, info or device.info)
    plan = variants.plan(variants.completed(knobs))
    verifier = Verifier(device, fixture or Fixture.of(problem), misaligned=True)
    assert verifier.fault(*verifier.load(plan)) is None
    return plan


def test_phases_take_each_pair_of_output_and_tap_once_and_no_other():
    for kernel, stride, dilation, padding in np.ndindex(7, 6, 4, 5):
        window, taken = Window((kernel + 1,), (stride + 1,), (dilation + 1,), (padding,)), []
        for phases in phases_along(window, 0, 13):
            places = [phases.start]
            for run in (*phases.repeats, phases.outputs, phases.taps):
                places = [place.moved(run.step, times) for place in places for times in range(run.extent)]
            taken += places
        offsets = {(out, tap): out + padding - tap * (dilation + 1) for out, tap in np.ndindex(13, kernel + 1)}
        assert sorted(taken) == [(*pair, at // (stride + 1)) for pair, at in offsets.items() if at % (stride + 1) == 0]


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (4, 2, 1), (3, 1, 1), (16, 8, 4)])
def test_a_kernel_of_whole_strides_is_one_launch(kernel, stride, padding):
    tensors = TensorSpec((8, 32, 32, 32)), TensorSpec((32, 32, kernel, kernel))
    problem = describe("conv_transpose2d", *tensors, stride=stride, padding=padding)
    variants = Variants(replace(problem, constants=("weights",)), GPU)
    assert sum(not launch.once for launch in variants.plan(variants.default).launches) == 1


@pytest.mark.parametrize(("groups", "algorithm"), [(1, "blocks"), (1, "packed"), (8, "depthwise")])
@pytest.mark.thorough
def test_a_transposed_convolution_takes_any_epilogue(device, groups, algorithm):
    tensors = TensorSpec((2, 4, 5, 8), "f16"), TensorSpec((8, 4, 3, 8 // groups), "f16"), TensorSpec(8)
    problem = describe("conv_transpose2d", *tensors, stride=2, padding=1, groups=groups, layout="NHWC")
    more = {"x1": TensorSpec((2, 8, 9, 8), "f16"), "x2": TensorSpec((1, 1, 9, 1))}
    epilogue = problem.epilogue.then(apply("tanh", load(RESULT) * load("x2")) - load("x1"))
    problem = replace(problem, inputs={**problem.inputs, **more}, epilogue=epilogue, output=TensorSpec((2, 8, 9, 8)))
    checked_plan(device, problem, as_gpu(device.info), algorithm=algorithm)


@pytest.mark.parametrize(
    ("mode", "padding_mode"), [("linear", "zeros"), ("cubic", "border"), ("nearest", "reflection")]
)
def test_wild_coordinates_stay_inside(device, monkeypatch, mode, padding_mode):
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 1e12, 0.25])
    inputs = {"x": np.arange(60, dtype="f4").reshape(1, 3, 4, 5), "grid": np.stack(np.meshgrid(wild, wild), -1)[None]}
    problem = describe(ALL_OPERATORS["grid_sample"], **inputs, mode=mode, padding_mode=padding_mode)
    monkeypatch.setattr(problem.op, "tuning_inputs", lambda *_: inputs)
    fixture = Fixture.of(problem)
    assert np.isfinite(fixture.answers[0].expected).all()
    checked_plan(device, problem, fixture=fixture)


def recurrence(name, steps, size, batch=3, dtype="f32"):
    """With every optional input."""
    op = ALL_OPERATORS[name]
    tensors = {
        "x": TensorSpec((steps, batch, 2, op.gates * size), dtype),
        "weights": TensorSpec((2, size, op.gates * size), dtype),
        "lengths": TensorSpec(batch, "s32"),
        **dict.fromkeys(op.states, TensorSpec((2, batch, size), dtype)),
        **{name: TensorSpec((2, len(parts) * size)) for name, parts in op.vectors.items()},
    }
    return describe(op, **tensors, direction="bidirectional")


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("algorithm", ["sequence", "stepwise"])
def test_a_recurrence_fits_four_buffers_and_a_cap_on_loops(device, name, algorithm):
    least = replace(device.info, max_buffers=4, max_loop_steps=100, local_memory=16 << 10, max_local_size=128)
    plan = checked_plan(device, recurrence(name, 23, 8, dtype="f16"), least, algorithm=algorithm)
    assert len(plan.launches) > len({launch.code for launch in plan.launches})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps", "size"), [("lstm", 3000, 32), ("gru", 40, 1024), ("lstm", 3, 1500)])
def test_long_and_wide_recurrences(device, name, steps, size):
    checked_plan(device, recurrence(name, steps, size, batch=2))


@pytest.mark.parametrize("info", [GPU, GLES])
def test_a_sequence_of_any_length_is_one_small_kernel(info):
    plans = [
        (variants := Variants(recurrence("lstm", steps, 256), info)).plan(variants.default) for steps in (2, 50000)
    ]
    assert [len(plan.launches) for plan in plans] == [1, 1]
    assert len({plan.launches[0].source.count("\n") for plan in plans}) == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")
def test_transposed_convolutions_on_emulated_tensor_cores(tmp_path):
    code = """
        from dataclasses import replace

        import kernwright
        from kernwright import TensorSpec, describe
        from kernwright.algorithms.variants import Variants
        from kernwright.tuner.measure.fixture import Fixture
        from kernwright.tuner.measure.verifier import Verifier
        from tests.ptx_emulation import emulated

        device = kernwright.get_device()
        info = replace(device.info, features=(*device.info.features, "ptx_mma"), local_memory=32 << 10)
        for layout, x, weights, padding, extra in [
            ("NHWC", (1, 3, 4, 8), (8, 2, 2, 8), 0, 0),
            ("NHWC", (1, 3, 4, 12), (12, 4, 4, 5), 1, 0),
            ("NCHW", (1, 8, 2, 8), (8, 3, 2, 2), 0, 0),
            ("NCHW", (1, 5, 3, 4), (5, 8, 3, 3), 1, 1),
            # One tap for each phase, of which the second reads x one pixel further on.
            ("NCHW", (1, 8, 2, 8), (8, 4, 1, 2), (0, 0, 1, 0), (0, 1)),
        ]:
            tensors = TensorSpec(x, "f16"), TensorSpec(weights, "f16")
            window = {"stride": 2, "padding": padding, "output_padding": extra}
            problem = describe("conv_transpose2d", *tensors, **window, layout=layout)
            variants = Variants(problem, info)
            plan = variants.plan(variants.completed({"algorithm": "tensor_cores"}))
            verifier = Verifier(device, Fixture.of(problem), misaligned=True)
            print(verifier.fault(*verifier.load(emulated(plan))))
    """
    assert simulated(code, tmp_path / "log") == ("\n".join(["None"] * 5), "")
