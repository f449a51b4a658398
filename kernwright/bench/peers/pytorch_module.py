"""One of the suite's ONNX models as a PyTorch module, written as a user of PyTorch would have it for inference.

It knows only the nodes that those models have, as they have them. The suite checks each peer's output.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from kernwright.graph.onnx_import.file import read_model
from kernwright.graph.onnx_import.model import OnnxNode


def _attention(q: Any, k: Any, v: Any, *, q_num_heads: int, kv_num_heads: int) -> Any:
    heads = (own.unflatten(-1, (q_num_heads, -1)).transpose(1, 2) for own in (q, k, v))
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


_LAYERS: dict[str, Callable[..., Any]] = {
    "Conv": lambda x, w, b=None, *, strides, pads, group, **_: functional.conv2d(x, w, b, strides, pads[:2], 1, group),
    "MaxPool": lambda x, *, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Gemm": lambda x, w, b, **_: functional.linear(x, w, b),
    "LayerNormalization": lambda x, scale, bias, *, epsilon: functional.layer_norm(
        x, scale.shape, scale, bias, epsilon
    ),
    "Attention": _attention,
    "Gather": lambda x, at, *, axis=0: x.select(axis, at) if isinstance(at, int) else functional.embedding(at, x),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Flatten": lambda x: x.flatten(1),
    "Reshape": torch.reshape,
    "Add": torch.add,
    "Mul": torch.mul,
    "Relu": torch.relu_,
    "Clip": torch.clamp_,
    "Sigmoid": torch.sigmoid,
    "Silu": functional.silu,
    "Gelu": functional.gelu,
}


class _Step(NamedTuple):
    op: str
    inputs: Sequence[str]
    output: str
    attributes: dict[str, Any]


class OnnxModule(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, path: Path) -> None:
        super().__init__()
        model = read_model(path)
        arrays = {name: torch.tensor(array) for name, array in model.weights.items()}
        self.steps = _joined(model.steps, arrays)
        self.ends = model.inputs[0].name, model.outputs[0]
        self.last_reader = {name: step.output for step in self.steps for name in step.inputs}
        weights = {name: own for name, own in arrays.items() if own.ndim and own.is_floating_point()}
        self.numbers = {name: own.tolist() for name, own in arrays.items() if name not in weights}
        self.weights = torch.nn.ParameterDict({name: own for name, own in weights.items() if name in self.last_reader})

    def forward(self, x: Any) -> Any:
        values = {self.ends[0]: x, **self.numbers, **dict(self.weights.items())}
        for step in self.steps:
            values[step.output] = _LAYERS[step.op](*(values[name] for name in step.inputs), **step.attributes)
            for name in step.inputs:
                if self.last_reader[name] == step.output:
                    values.pop(name, None)
        return values[self.ends[1]]


def _joined(nodes: Sequence[OnnxNode], arrays: dict[str, Any]) -> list[_Step]:
    """Folds batch norm into `arrays`, and finds the linear layers and SiLUs that ONNX spells in two nodes."""
    steps: list[_Step] = []
    readers = Counter(name for node in nodes for name in node.inputs)
    for node in nodes:
        step = _Step(node.op, node.inputs, node.outputs[0], dict(node.attributes))
        last = steps[-1] if steps and readers[steps[-1].output] == 1 and steps[-1].output in node.inputs else None
        if last and node.op == "BatchNormalization":
            (x, weights), (gamma, beta, mean, var) = last.inputs, node.inputs[1:]
            scale = arrays[gamma] / torch.sqrt(arrays[var] + 1e-5)
            arrays[weights] *= scale.reshape(-1, 1, 1, 1)
            arrays[beta] -= arrays[mean] * scale
            steps[-1] = last._replace(inputs=(x, weights, beta), output=step.output)
        elif last and (last.op, node.op) == ("MatMul", "Add"):
            arrays[last.inputs[1]] = arrays[last.inputs[1]].T.contiguous()
            steps[-1] = _Step("Gemm", (*last.inputs, node.inputs[1]), step.output, {})
        elif last and (last.op, node.op) == ("Sigmoid", "Mul") and last.inputs[0] in node.inputs:
            steps[-1] = _Step("Silu", last.inputs, step.output, {})
        else:
            steps.append(step)
    return steps
