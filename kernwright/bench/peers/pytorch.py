"""PyTorch, eager and compiled. On an NVIDIA GPU that is cuBLAS and cuDNN."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import F32, QUANTIZED, HostArray
from kernwright.core.epilogue import Activation
from kernwright.core.problem import Problem
from kernwright.operators.common.activations import parse_activation

Function = Callable[..., Any]


def contender(name: str, problem: Problem, inputs: Mapping[str, HostArray], device: Device) -> Contender | None:
    on_cpu = device.info.kind == "cpu"
    if not on_cpu and not (torch.cuda.is_available() and torch.cuda.get_device_name() in device.name):
        return None
    function = _TRANSLATIONS[problem.op.name](problem) if problem.op.name in _TRANSLATIONS else None
    # Compiling a lone matrix product or attention only wraps the same library call.
    if function is None or (name == "torch.compile" and problem.op.name in ("gemm", "attention")):
        return None
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if name == "torch.compile":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    tensors = {
        key: _as_nchw(problem, key, torch.from_numpy(array).to("cpu" if on_cpu else "cuda"))
        for key, array in inputs.items()
    }

    def call() -> Any:
        with torch.inference_mode():
            return function(**tensors)

    def result() -> HostArray:
        y = call()
        array: HostArray = (y.permute(0, 2, 3, 1) if problem.params.get("layout") == "NHWC" else y).cpu().numpy()
        return array

    return Contender(call, (lambda: None) if on_cpu else torch.cuda.synchronize, result)


def _as_nchw(problem: Problem, name: str, tensor: Any) -> Any:
    """NHWC data is PyTorch's channels_last: the same memory, seen in NCHW order."""
    if problem.params.get("layout") != "NHWC" or tensor.ndim != 4:
        return tensor
    if name == "weights" and problem.op.name == "depthwise_conv2d":
        return tensor.permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)
    return tensor.permute(0, 3, 1, 2)


def _activated(y: Any, activation: Activation | None) -> Any:
    if activation is None:
        return y
    if activation.kind == "clamp":
        return y.relu_() if activation == Activation("clamp", 0.0) else y.clamp_(activation.low, activation.high)
    return functional.leaky_relu_(y, activation.slope) if activation.slope else getattr(functional, activation.kind)(y)


def _convolution(problem: Problem) -> Function | None:
    params = problem.params
    top, bottom, left, right = params["padding"]
    if problem.first_input.dtype in QUANTIZED or (top, left) != (bottom, right):
        return None

    def convolution(x: Any, weights: Any, bias: Any = None) -> Any:
        groups = x.shape[1] // weights.shape[1]
        y = functional.conv2d(x, weights, bias, params["stride"], (top, left), params["dilation"], groups)
        return _activated(y, problem.epilogue.activation)

    return convolution


def _lrn(problem: Problem) -> Function | None:
    size, coeff, beta, kappa = (problem.params[name] for name in ("size", "coeff", "beta", "kappa"))
    if problem.params["kind"] != "cross_map" or size % 2 == 0:
        return None
    order = torch.channels_last if problem.params["layout"] == "NHWC" else torch.contiguous_format
    return lambda x: functional.local_response_norm(x, size, coeff * size, beta, kappa).contiguous(memory_format=order)


def _batch_norm(problem: Problem) -> Function:
    def batch_norm(x: Any, mean: Any, var: Any, gamma: Any = None, beta: Any = None) -> Any:
        y = functional.batch_norm(x, mean, var, gamma, beta, eps=problem.params["epsilon"])
        return _activated(y, problem.epilogue.activation)

    return batch_norm


def _layer_norm(problem: Problem) -> Function:
    shape, epsilon = problem.output.shape[problem.params["axis"] :], problem.params["epsilon"]
    return lambda x, scale=None, bias=None: functional.layer_norm(x, shape, scale, bias, epsilon)


def _rms_norm(problem: Problem) -> Function:
    shape, epsilon = problem.output.shape[problem.params["axis"] :], problem.params["epsilon"]
    return lambda x, scale=None: functional.rms_norm(x, shape, scale, epsilon)


def _group_norm(problem: Problem) -> Function:
    """On a GPU, PyTorch gives NCHW for either layout. It is not made to pay for a copy back."""
    groups, epsilon = problem.params["groups"], problem.params["epsilon"]
    activation = parse_activation(problem.params["activation"])
    return lambda x, scale=None, bias=None: _activated(
        functional.group_norm(x, groups, scale, bias, epsilon), activation
    )


def _attention(problem: Problem) -> Function:
    """PyTorch's fused f32 kernel takes no grouped heads, so it gets keys and values repeated ahead of the timing."""
    sharing = problem.inputs["q"].shape[1] // problem.inputs["k"].shape[1]
    repeats = sharing > 1 and problem.output.dtype == F32
    repeated = functools.cache(lambda x: x.repeat_interleave(sharing, 1) if repeats else x)
    options = {"scale": problem.params["scale"], "is_causal": problem.params["causal"]}
    options["enable_gqa"] = sharing > 1 and not repeats
    return lambda q, k, v, mask=None: functional.scaled_dot_product_attention(
        q, repeated(k), repeated(v), mask, **options
    )


def _blocks_moved(x: Any, layout: str, block: tuple[int, int], to_batch: bool) -> Any:
    """One permuting copy, in the memory order of the layout."""
    (n, c, h, w), (rows, columns) = x.shape, block
    n_out, c_out = (n * rows * columns, c) if to_batch else (n, c * rows * columns)
    if layout == "NCHW":
        blocks = x.view(n, c, h // rows, rows, w // columns, columns)
        moved = blocks.permute((3, 5, 0, 1, 2, 4) if to_batch else (0, 3, 5, 1, 2, 4))
        return moved.reshape(n_out, c_out, h // rows, w // columns)
    blocks = x.permute(0, 2, 3, 1).view(n, h // rows, rows, w // columns, columns, c)
    moved = blocks.permute((2, 4, 0, 1, 3, 5) if to_batch else (0, 1, 3, 2, 4, 5))
    return moved.reshape(n_out, h // rows, w // columns, c_out).permute(0, 3, 1, 2)


def _reorg(problem: Problem) -> Function | None:
    stride, layout = problem.params["stride"], problem.params["layout"]
    return (lambda x: _blocks_moved(x, layout, (stride, stride), False)) if problem.params["order"] == "dcr" else None


def _space_to_batch(problem: Problem) -> Function:
    (top, bottom, left, right), block, layout = (problem.params[name] for name in ("padding", "block", "layout"))
    return lambda x: _blocks_moved(functional.pad(x, (left, right, top, bottom)), layout, block, True)


def _interleave(problem: Problem) -> Function:
    rows, columns = problem.first_input.shape

    def interleave(a: Any) -> Any:
        whole = functional.pad(a, (0, 0, 0, -rows % 4)) if rows % 4 else a
        return whole.view(-1, 4, columns).transpose(1, 2).reshape(-1, 4 * columns)

    return interleave


def _gemm(problem: Problem) -> Function:
    multiply = torch._int_mm if problem.first_input.dtype in QUANTIZED else torch.matmul
    return lambda a, b: multiply(a, b.T if problem.params["trans_b"] else b)


_TRANSLATIONS: dict[str, Callable[[Problem], Function | None]] = {
    "depthwise_conv2d": _convolution,
    "conv2d": _convolution,
    "lrn": _lrn,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "attention": _attention,
    "reorg": _reorg,
    "space_to_batch": _space_to_batch,
    "interleave4x4": _interleave,
    "gemm": _gemm,
}
