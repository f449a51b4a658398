"""onnxruntime on a CPU, one small graph for each problem. Its image operators take NCHW, so NHWC is transposed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import F32, HostArray
from kernwright.core.problem import Problem


class _Chain:
    """A graph in which each node takes the last one's result."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.last = "x"

    def add(self, kind: str, *operands: Any, **attributes: Any) -> None:
        names = [f"constant{len(self.constants) + at}" for at in range(len(operands))]
        self.constants += [
            numpy_helper.from_array(np.asarray(value), name) for value, name in zip(operands, names, strict=True)
        ]
        self.nodes.append(helper.make_node(kind, [self.last, *names], [f"value{len(self.nodes)}"], **attributes))
        self.last = self.nodes[-1].output[0]

    def permute(self, split: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> None:
        self.add("Reshape", split)
        self.add("Transpose", perm=order)
        self.add("Reshape", shape)


def cpu_session(model: bytes, device: Device) -> Any:
    """On as many cores as the device has, which it lets go of after each run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(device.info.compute_units, os.cpu_count() or 1)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def contender(name: str, problem: Problem, inputs: Mapping[str, HostArray], device: Device) -> Contender | None:
    chain, translate = _Chain(), _TRANSLATIONS.get(problem.op.name)
    if (
        device.info.kind != "cpu"
        or problem.output.dtype != F32
        or not translate
        or not translate(chain, problem, inputs)
    ):
        return None
    x, y = next(iter(inputs.values())), np.empty(problem.output.shape, F32)
    ends = [
        [helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, array.shape)]
        for end, array in (("x", x), (chain.last, y))
    ]
    graph = helper.make_graph(chain.nodes, "case", ends[0], ends[1], chain.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = cpu_session(model.SerializeToString(), device)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output(chain.last, "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def result() -> HostArray:
        session.run_with_iobinding(binding)
        return y

    return Contender(result, lambda: None, result)


def _in_nchw(chain: _Chain, problem: Problem, kind: str, *operands: Any, **attributes: Any) -> bool:
    transposed, activation = problem.params["layout"] == "NHWC", problem.epilogue.activation
    if transposed:
        chain.add("Transpose", perm=(0, 3, 1, 2))
    chain.add(kind, *operands, **attributes)
    if activation and activation.slope:
        chain.add("LeakyRelu", alpha=activation.slope)
    elif activation and activation.high is None:
        chain.add("Relu")
    elif activation:
        chain.add("Clip", np.float32(activation.low), np.float32(activation.high))
    if transposed:
        chain.add("Transpose", perm=(0, 2, 3, 1))
    return True


def _convolution(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    params, weights = problem.params, inputs["weights"]
    if params["layout"] == "NHWC":
        weights = weights.transpose((3, 0, 1, 2) if problem.op.name == "depthwise_conv2d" else (0, 3, 1, 2))
    top, bottom, left, right = params["padding"]
    group = inputs["x"].shape[params["layout"].index("C")] // weights.shape[1]
    window = {"strides": params["stride"], "dilations": params["dilation"], "pads": (top, left, bottom, right)}
    return _in_nchw(
        chain, problem, "Conv", weights, *([inputs["bias"]] if "bias" in inputs else []), group=group, **window
    )


def _lrn(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    size, coeff, beta, kappa = (problem.params[name] for name in ("size", "coeff", "beta", "kappa"))
    return problem.params["kind"] == "cross_map" and _in_nchw(
        chain, problem, "LRN", size=size, alpha=coeff * size, beta=beta, bias=kappa
    )


def _batch_norm(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    parameters = [inputs[name] for name in ("gamma", "beta", "mean", "var")]
    return _in_nchw(chain, problem, "BatchNormalization", *parameters, epsilon=problem.params["epsilon"])


def _reorg(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    stride = problem.params["stride"]
    if problem.params["layout"] == "NCHW":
        chain.add("SpaceToDepth", blocksize=stride)
    else:
        n, h, w, c = problem.first_input.shape
        chain.permute((n, h // stride, stride, w // stride, stride * c), (0, 1, 3, 2, 4), problem.output.shape)
    return bool(problem.params["order"] == "dcr")


def _space_to_batch(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    (top, bottom, left, right), (rows, columns) = problem.params["padding"], problem.params["block"]
    n, (_, *rest) = problem.first_input.shape[0], problem.output.shape
    if problem.params["layout"] == "NCHW":
        chain.add("Pad", (0, 0, top, left, 0, 0, bottom, right))
        chain.permute((n, rest[0], rest[1], rows, rest[2], columns), (3, 5, 0, 1, 2, 4), problem.output.shape)
    else:
        chain.add("Pad", (0, top, left, 0, 0, bottom, right, 0))
        chain.permute((n, rest[0], rows, rest[1], columns, rest[2]), (2, 4, 0, 1, 3, 5), problem.output.shape)
    return True


def _interleave(chain: _Chain, problem: Problem, inputs: Mapping[str, HostArray]) -> bool:
    rows, columns = problem.first_input.shape
    if rows % 4:
        chain.add("Pad", (0, 0, -rows % 4, 0))
    chain.permute((-1, 4, columns), (0, 2, 1), problem.output.shape)
    return True


_TRANSLATIONS: dict[str, Callable[[_Chain, Problem, Mapping[str, HostArray]], bool]] = {
    "depthwise_conv2d": _convolution,
    "lrn": _lrn,
    "batch_norm": _batch_norm,
    "reorg": _reorg,
    "space_to_batch": _space_to_batch,
    "interleave4x4": _interleave,
}
