"""A driver that refuses kernels, has few storage buffers, or has a watchdog. The drivers here are made to act so."""

import json
from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright import DeviceError, TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.backends.opencl.launcher import KernelLauncher
from kernwright.codegen import watchdog
from kernwright.core.device_info import Feature
from kernwright.core.errors import RefusedError
from kernwright.runtime import choice
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with
from tests.commands import run
from tests.graphs import Sketch, assert_same

X = np.random.default_rng(0).uniform(-1, 1, (3, 50, 70)).astype("f4")


def is_right(device, problem, plan):
    verifier = Verifier(device, Fixture.of(problem), misaligned=True)
    return verifier.fault(*verifier.load(plan)) is None


@pytest.fixture(params=["build", "launch"])
def small_groups(request, opencl, monkeypatch):
    """The driver takes no group of more than four work-items, and says so when it builds or when it launches."""

    def picky(self, queue, program, launch):
        if launch.local and launch.local[0] > 4:
            if request.param == "build":
                raise RefusedError("too many registers")
            launch = replace(launch, grid=(launch.grid[0] + 1,))  # No multiple of the local size.
        usual(self, queue, program, launch)

    usual = KernelLauncher.__init__
    monkeypatch.setattr(KernelLauncher, "__init__", picky)
    monkeypatch.setattr(type(opencl), "_rehearse", lambda *_: None)
    monkeypatch.setattr(choice, "_refusals", {})
    return opencl


def test_a_call_steps_down(small_groups):
    problem = kernwright.describe(ops.elementwise, TensorSpec(X.shape), function="neg")
    with pytest.warns(UserWarning, match="tries another variant"):
        kernel = kernwright.prepare(problem, device=small_groups)
        assert np.array_equal(kernel(X), -X)
    assert kernel.config["local_size"] <= 4
    with pytest.raises((DeviceError, RefusedError)):
        kernwright.prepare(problem, device=small_groups, config={"local_size": 16})(X)


def test_a_network_steps_down(small_groups):
    net = Sketch(*X.shape)
    with pytest.warns(UserWarning, match="tries another variant"):
        assert_same(kernwright.load_onnx(net.model(net("Abs", net.x)), device=small_groups).run({"x": X}), [abs(X)])


@pytest.mark.parametrize("target", ["elementwise --a 3x50x70 --function neg", "model.onnx"])
def test_an_export_steps_down(small_groups, target, tmp_path, monkeypatch):
    net = Sketch(*X.shape)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(net.model(net("Abs", net.x)).SerializeToString())
    monkeypatch.setattr(small_groups, "info", replace(small_groups.info, kind="gpu"))
    run(f"export {target} --device opencl -o out")
    [launch] = json.loads((tmp_path / "out/manifest.json").read_text())["launches"]
    assert launch["local"] is None or launch["local"][0] <= 4


@pytest.mark.parametrize(("api", "dtype"), [("gles", "f4"), ("vulkan", "f2")])
def test_inputs_share_a_buffer_where_there_are_too_few(device, api, dtype):
    device, vector = device_with(api), TensorSpec(7, dtype)
    problem = kernwright.describe(ops.batch_norm, TensorSpec((2, 7, 3, 5), dtype), *[vector] * 4)
    plan = choice.choose(Variants(problem, replace(device.info, max_buffers=4))).plan
    assert len(plan.launches) > 1
    assert is_right(device, problem, plan)


@pytest.mark.parametrize("api", ["opencl", "gles", "vulkan"])
def test_a_long_launch_is_cut_into_parts(device, monkeypatch, api):
    device, problem = device_with(api), kernwright.describe(ops.softmax, TensorSpec((1500, 9)))
    monkeypatch.setattr(watchdog, "submission_limit", lambda device: problem.op.work(problem) / 2.5)
    plan = choice.choose(Variants(problem, device.info)).plan
    assert [launch.flush for launch in plan.launches] == [True] * 3
    assert is_right(device, problem, plan)


def test_opencl_without_64_bit_integers(opencl):
    info = replace(opencl.info, features=tuple(own for own in opencl.info.features if own != Feature.SIZED_INTEGERS))
    problem = kernwright.describe(ops.transpose, TensorSpec((5, 7), "i8"), axes=(1, 0))
    plan = choice.choose(Variants(problem, info)).plan
    assert not any("long" in launch.code for launch in plan.launches)
    assert is_right(opencl, problem, plan)


def test_a_queue_is_flushed_before_another_waits_for_it(opencl, monkeypatch):
    import pyopencl as cl
    import pyopencl.array

    context, flushed = cl.Context([opencl.queue.device]), []
    first, second = cl.CommandQueue(context), cl.CommandQueue(context)
    monkeypatch.setattr(cl.CommandQueue, "flush", lambda queue: flushed.append(queue))
    negated = ops.elementwise(pyopencl.array.to_device(first, X), function="neg")
    assert not flushed
    assert np.array_equal(ops.elementwise(negated.with_queue(second), function="neg").get(), X)
    assert flushed == [first]


def test_constants_of_any_shape_are_packed_by_one_kernel(device):
    sources = set()
    for rows, depth, columns in ((20, 33, 17), (24, 16, 50)):
        problem = kernwright.describe(ops.gemm, TensorSpec((rows, depth)), TensorSpec((depth, columns)))
        variants = Variants(replace(problem, constants=("b",)), device.info)
        plan = variants.plan(variants.default)
        sources |= {launch.code for launch in plan.launches if launch.once}
        assert is_right(device, variants.problem, plan)
    assert len(sources) == 1
