"""Nodes that the user's own operators compute."""

from collections.abc import Mapping
from typing import Any

from kernwright.api.describing import op_of, signature_of
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Op
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Converter


def custom_operators(custom_ops: Any) -> dict[str, Op]:
    if custom_ops is None:
        return {}
    if not isinstance(custom_ops, Mapping) or not all(isinstance(key, str) for key in custom_ops):
        raise invalid("custom_ops", custom_ops, 'a mapping from "Type" or "domain::Type" to what custom_op returned')
    return {key: op_of(operator) for key, operator in custom_ops.items()}


def converter_for(op: Op) -> Converter:
    """The node's inputs are the operator's tensors, in their order, and its attributes are the parameters."""

    def convert(build: Builder, /, *inputs: Value | None, **attributes: Any) -> tuple[Value, ...]:
        if len(inputs) > len(op.tensors):
            raise invalid("the number of its inputs", len(inputs), f"the tensors of {op.name}: {', '.join(op.tensors)}")
        given = {name: value for name, value in zip(op.tensors, inputs, strict=False) if value is not None}
        params = {name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()}
        try:
            signature_of(op).bind(**given, **params)
        except TypeError as error:
            raise InvalidArgumentError(f"{op.name} does not fit the node: {error}") from None
        return build.calls(op, given, **params)

    return convert
