"""Joins nodes into layers. An expression moves into the kernel that reads its result, or that makes its input."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from kernwright.api.describing import signature_of
from kernwright.core.dtypes import BOOL, F32, QUANTIZED
from kernwright.core.epilogue import RESULT, split_activation
from kernwright.core.expression import LOAD, Expr, load, loads_of, nodes_of, rewritten, select, substituted
from kernwright.core.functions import FUNCTIONS
from kernwright.graph.computes import compute_node, inlined, pulled_back
from kernwright.graph.index_map import IndexMap
from kernwright.graph.ir import Call, Compute, Concat, Graph, Node, Tensor, Value
from kernwright.graph.passes.idioms import as_activation
from kernwright.graph.passes.wishes import CHANNELS_LAST
from kernwright.operators.common.activations import as_argument

#: What one kernel may hold. Every tensor takes a binding, of which OpenGL ES drivers often have 16.
MOST_TENSORS, _MOST_STEPS = 13, 128
#: An epilogue is repeated for each vector of a product's tile, and competes with that for registers.
_MOST_EPILOGUE_OPERANDS, _MOST_EPILOGUE_STEPS = 4, 48
#: Up to this many evaluations cost less than a launch does, however costly the function.
_FEW_EVALUATIONS = 2**14

#: Says whether a producer should move into a consumer, given its tensors that other nodes need too.
Rule = Callable[[Compute, Compute, set[Tensor]], bool]


def fuse(graph: Graph) -> Graph:
    """Epilogues come before the wider rules, since they save a trip through memory where those only save a launch."""
    # Sums go to 8 bits in the kernel that makes them, before that step could move into a later one.
    graph = _with_epilogues(graph, lambda node: node.results[0].dtype in QUANTIZED)
    graph = _with_epilogues(_merged(graph, _is_elementwise_step))
    graph = _with_epilogues(_merged(_with_selects(graph), _is_worth_recomputing))
    return _merged(graph, _is_read_once)


def _reads(consumer: Compute, producer: Compute) -> list[Value]:
    return [value for value in consumer.inputs.values() if value.tensor in producer.writes]


def _is_read_once(consumer: Compute, producer: Compute, shared: set[Tensor]) -> bool:
    """Nothing is computed twice. What others need too becomes a further output, as in a residual add and its norm."""
    reads = _reads(consumer, producer)
    return bool(producer.axes) or (len(reads) == 1 and reads[0].inverse is not None)


def _is_elementwise_step(consumer: Compute, producer: Compute, shared: set[Tensor]) -> bool:
    return not (shared or consumer.axes or producer.axes) and _is_read_once(consumer, producer, shared)


def _is_worth_recomputing(consumer: Compute, producer: Compute, shared: set[Tensor]) -> bool:
    evaluations, steps = len(_reads(consumer, producer)) * consumer.size, nodes_of(producer.results)
    if shared or producer.axes or evaluations <= producer.size:
        return not shared
    cheap = all(FUNCTIONS[step.function].is_cheap for step in steps if step.function in FUNCTIONS)
    return evaluations <= _FEW_EVALUATIONS or (cheap and not _has_pairs(steps))


def _has_pairs(steps: Iterable[Expr]) -> bool:
    """64-bit integers would cost a kernel its vectors."""
    return any(step.dtype.itemsize == 8 for step in steps)


def _merged(graph: Graph, rule: Rule) -> Graph:
    """From the last node back, each moves into the first that reads it, so the branches of a diamond meet in one."""
    nodes = dict(enumerate(graph.nodes))
    readers: defaultdict[Tensor, set[int]] = defaultdict(set)
    for position, tensors in enumerate([*(node.reads for node in graph.nodes), _results(graph)]):
        for tensor in tensors:
            readers[tensor].add(position)
    waiting = list(nodes)
    while waiting:
        producer = nodes.get(position := waiting.pop())
        if not isinstance(producer, Compute):
            continue
        first = min(reader for tensor in producer.writes for reader in readers[tensor])
        consumer, shared = nodes.get(first), {tensor for tensor in producer.writes if readers[tensor] - {first}}
        if not isinstance(consumer, Compute) or consumer.needs_stored_inputs or not rule(consumer, producer, shared):
            continue
        joined = inlined(consumer, producer, shared)
        if not joined or len(joined.inputs) + len(joined.outputs) > MOST_TENSORS or _steps(joined) > _MOST_STEPS:
            continue
        for tensor in producer.writes:
            readers[tensor].discard(first)
        for tensor in producer.reads:
            readers[tensor] = readers[tensor] - {position} | {first}
        del nodes[position]
        nodes[first] = replace(joined, results=tuple(rewritten(joined.results, as_activation)))
        # With a reduction in it, it may now fit into a reader that it did not fit before.
        waiting.append(first)
    return replace(graph, nodes=tuple(nodes.values()))


def _results(graph: Graph) -> list[Tensor]:
    return [value.tensor for value in graph.outputs.values()]


def _steps(node: Compute) -> int:
    return len(nodes_of(node.results))


def _with_epilogues(graph: Graph, wanted: Callable[[Compute], bool] = lambda node: True) -> Graph:
    """A call takes the place of the node that becomes its epilogue, where all of that one's inputs are ready."""
    sole, calls, nodes = graph.sole_readers(), dict[Tensor, Call](), list[Node]()
    for node in graph.nodes:
        if isinstance(node, Compute) and not node.needs_stored_inputs and wanted(node):
            # An 8-bit tensor is better widened by the expression that reads it than stored as floats.
            is_read = node.outputs[0].dtype.kind == "f" and isinstance(sole.get(node.writes[0]), Compute)
            made = (own for own in node.reads if own in calls and own in sole)
            options = (_with_epilogue(calls[own], node) for own in made if not (is_read and own.dtype in QUANTIZED))
            node = next(filter(None, options), node)
        if isinstance(node, Call) and (node.op.takes_epilogue or _takes_activation(node)):
            calls[node.writes[0]] = node
        nodes.append(node)
    return graph.with_nodes(nodes)


def _with_epilogue(call: Call, later: Compute) -> Call | None:
    steps, found = nodes_of(later.results), pulled_back(later, call.outputs[0])
    # Only kernels that read 8-bit tensors can store integers.
    of_floats = next(iter(call.inputs.values())).dtype not in QUANTIZED
    if not found or (of_floats and later.results[0].dtype != F32) or _has_pairs(steps):
        return None
    own, moved = found
    if not call.op.takes_epilogue:
        return _with_activation(call, later, moved)
    # A product reads and writes by plain strides. Anything else would cost the copy that the epilogue is to save.
    if not all(map(_may_be_plain, (*moved.inputs.values(), *moved.outputs))):
        return None
    inputs, loads = dict(call.inputs), {own: call.epilogue}
    for name, value in moved.inputs.items():
        if name != own:
            if value.collapsed().map.repeats > 1:
                return None
            free = call.op.addend and call.op.addend not in inputs and call.outputs[0].shape == value.collapsed().shape
            loads[name] = load(call.op.addend if free else f"operand{len(inputs)}", value.dtype)
            inputs[loads[name].value] = value
    [epilogue] = rewritten(substituted(later.results, loads), _result_first)
    fused = replace(call, names=(*call.names, *later.names), inputs=inputs, outputs=moved.outputs, epilogue=epilogue)
    small = len(fused.operands) <= _MOST_EPILOGUE_OPERANDS and len(nodes_of([epilogue])) <= _MOST_EPILOGUE_STEPS
    return fused if small else None


def _may_be_plain(value: Value) -> bool:
    """An image's pixels are rows of a matrix if it lies in NHWC, as between a convolution and a linear layer."""
    if value.is_constant or value.map.is_plain:
        return True
    shape = value.tensor.shape
    by_pixel = IndexMap.dense(shape, CHANNELS_LAST).seen_through(value.map) if len(shape) == 4 else None
    return by_pixel is not None and by_pixel.is_plain


def _takes_activation(call: Call) -> bool:
    return call.op.built_in and "activation" in signature_of(call.op).parameters and "activation" not in call.params


def _with_activation(call: Call, later: Compute, moved: Node) -> Call | None:
    inner, activation = split_activation(later.results[0])
    if inner.function != LOAD or activation is None or moved.outputs[0].dtype != call.outputs[0].dtype:
        return None
    params = {**call.params, "activation": as_argument(activation)}
    return replace(call, names=(*call.names, *later.names), outputs=moved.outputs, params=params)


def _result_first(node: Expr) -> Expr | None:
    """`residual + result` and `result + residual` are then one problem, the same that a call with a residual makes."""
    if node.function == "add" and RESULT not in loads_of(node.operands[:1]):
        return node.operands[1] + node.operands[0] if RESULT in loads_of(node.operands[1:]) else None
    return None


def _with_selects(graph: Graph) -> Graph:
    """Two halves that are joined only to be computed with, as in a rotary embedding, become a choice between them."""
    writers, sole = graph.writers(), graph.sole_readers()

    def needs_a_kernel(part: Value) -> bool:
        return not (part.inverse and isinstance(writers.get(part.tensor), Call | Concat))

    def converted(node: Node) -> Node:
        if not isinstance(node, Concat) or not isinstance(sole.get(node.writes[0]), Compute):
            return node
        parts = list(node.inputs.values())
        halves = len(parts) == 2 and parts[0].shape == parts[1].shape and all(map(needs_a_kernel, parts))
        return (halves and _as_select(node)) or node

    return replace(graph, nodes=tuple(map(converted, graph.nodes)))


def _as_select(concat: Concat) -> Compute | None:
    axis, (first, second) = concat.axis, concat.inputs.values()
    shape = (*first.shape[:axis], 2, *first.shape[axis:])

    def in_both_halves(part: Value) -> Value:
        return Value(part.tensor, IndexMap(part.map.offset, (*part.map.axes[:axis], ((2, 0),), *part.map.axes[axis:])))

    is_first = Value.constant(concat.name, np.reshape([True, False], (2, *[1] * (len(shape) - axis - 1))))
    inputs = {"is_first": is_first.expanded(shape), "first": in_both_halves(first), "second": in_both_halves(second)}
    choice = select(load("is_first", BOOL), load("first", first.dtype), load("second", first.dtype))
    return compute_node(concat.names, inputs, {Value(concat.writes[0], IndexMap.dense(shape)): choice})
