"""Matrix products."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

from kernwright.core.errors import invalid
from kernwright.core.expression import apply
from kernwright.graph.index_map import IndexMap
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import converts
from kernwright.graph.onnx_import.integer_products import integer_matmul, packed_matmul

#: A product of constants with up to this many terms is folded.
_MOST_FOLDED_TERMS = 2**22


@converts("Gemm")
def _gemm(
    build: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if alpha == beta == 1 and len(a.shape) == len(b.shape) == 2:
        left, right = (x.permuted((1, 0)) if turned else x for x, turned in ((a, transA), (b, transB)))
        if exact := integer_matmul(build, left, right, c):
            return exact
    vector = len(a.shape) == 1 and not transA
    inputs = {"a": build.reshape(a, (1, *a.shape)) if vector else a, "b": b, "c": c if beta else None}
    y = build.call("gemm", inputs, alpha=alpha, beta=beta or 1.0, trans_a=bool(transA), trans_b=bool(transB))
    return build.reshape(y, y.shape[1:]) if vector else y


@converts("MatMul")
def matmul(build: Builder, a: Value, b: Value) -> Value:
    if quantized := packed_matmul(build, a, b) or integer_matmul(build, a, b):
        return quantized
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    if len(b.shape) == 1:
        b = build.reshape(b, (*b.shape, 1))
    # A batch of products with one matrix is a single taller product.
    if len(b.shape) == 2:
        y = _product(build, build.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), b)
        return build.reshape(y, (*a.shape[:-1], *columns))
    y = _product(build, a if rows else build.reshape(a, (1, *a.shape)), b)
    return build.reshape(y, (*y.shape[:-2], *rows, *columns))


def _product(build: Builder, a: Value, b: Value) -> Value:
    """Of integers, of small constants, or with nothing to add up, it is a sum of products like any other."""
    folds = a.is_constant and b.is_constant and a.map.size * b.shape[-1] <= _MOST_FOLDED_TERMS
    if a.shape[-1] != b.shape[-2] or (a.dtype.kind == "f" and a.shape[-1] > 1 and not folds):
        return build.call("gemm", {"a": a, "b": b})
    a, b = build.reshape(a, (*a.shape, 1)), build.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    axis = max(len(a.shape), len(b.shape)) - 2
    return build.reduce(lambda a, b: apply("reduce_sum", a * b), a, b, axes=[axis], keepdims=False)


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes that an ellipsis stands for are numbered from the last."""

    value: Value
    labels: Sequence[str]

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arranged(self, labels: Sequence[str]) -> Value:
        return self.value.permuted([self.labels.index(label) for label in labels])


@converts("Einsum")
def _einsum(build: Builder, *inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(inputs):
        raise invalid("equation", equation, f"a term for each of {len(inputs)} inputs")
    labels = [_labels(text, len(x.shape)) for text, x in zip(left.split(","), inputs, strict=True)]
    counts = Counter(label for own in labels for label in own)
    spread = sorted((label for label in counts if not label.isalpha()), key=int)
    once = sorted(label for label in counts if label.isalpha() and counts[label] == 1)
    wanted = _labels(right, len(right) - 3 + len(spread) if "..." in right else len(right)) if arrow else spread + once
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise invalid("equation", equation, "a result whose labels are those of the inputs, each once")
    terms = [_diagonal(build, _Term(x, own)) for x, own in zip(inputs, labels, strict=True)]

    def joined(a: _Term, position: int) -> _Term:
        later = {label for term in terms[position + 1 :] for label in term.labels}
        return _contracted(build, a, terms[position], {*wanted, *later})

    return _summed(build, reduce(joined, range(1, len(terms)), terms[0]), wanted).arranged(wanted)


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    count = rank - len(before + after)
    if not all(map(str.isalpha, before + after)) or count < 0 or (count and not ellipsis):
        raise invalid("a term of the equation", text, f"a letter for each of {rank} axes")
    return [*before, *map(str, range(-count, 0)), *after]


def _diagonal(build: Builder, term: _Term) -> _Term:
    """Makes one axis of those that share a label."""
    extents, strides = term.extents, Counter[str]()
    if tuple(map(extents.get, term.labels)) != term.value.shape:
        raise invalid("the shape of an input", term.value.shape, "one extent for the axes that share a label")
    for label, stride in zip(term.labels, IndexMap.dense(term.value.shape).strides, strict=True):
        strides[label] += stride
    view = IndexMap.strided(list(extents.values()), [strides[label] for label in extents])
    return _Term(build.view(term.value, view), list(extents))


def _summed(build: Builder, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    total = build.reduce(lambda x: apply("reduce_sum", x), term.value, axes=axes, keepdims=False)
    return _Term(total, [label for label in term.labels if label in kept])


def _contracted(build: Builder, a: _Term, b: _Term, kept: set[str]) -> _Term:
    """As one batch of matrix products."""
    a, b = _summed(build, a, kept | set(b.labels)), _summed(build, b, kept | set(a.labels))
    extents = a.extents | {label: extent for label, extent in b.extents.items() if a.extents.get(label, 1) == 1}
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))

    def matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        labels = batch + first + second
        whole = build.expand(term.arranged(labels), [extents[label] for label in labels])
        sides = (math.prod(extents[label] for label in side) for side in (first, second))
        return build.reshape(whole, (*whole.shape[: len(batch)], *sides))

    y, labels = matmul(build, matrices(a, rows, inner), matrices(b, inner, columns)), batch + rows + columns
    return _Term(build.reshape(y, [extents[label] for label in labels]), labels)
