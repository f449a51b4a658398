"""ONNX's own nodes for attention and rotary embedding."""

import math
from functools import reduce
from typing import Literal

import numpy as np

from kernwright.core.dtypes import BOOL
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import converts
from kernwright.graph.onnx_import.indexing import gather
from kernwright.graph.onnx_import.products import matmul
from kernwright.graph.onnx_import.reductions import positions
from kernwright.operators.common.formulas import softmax


def _by_heads(build: Builder, x: Value, heads: int) -> Value:
    """As (batch, heads, sequence, size)."""
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise invalid("the shape of an input", x.shape, f"four axes, or three of which the last has {heads} heads")
    return build.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).permuted((0, 2, 1, 3))


def _in_form_of(build: Builder, y: Value, x: Value) -> Value:
    batch, heads, sequence, size = y.shape
    return y if len(x.shape) == 4 else build.reshape(y.permuted((0, 2, 1, 3)), (batch, sequence, heads * size))


@converts("Attention")
def _attention(
    build: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Value]:
    q, k, v = _by_heads(build, query, q_num_heads), *(_by_heads(build, x, kv_num_heads) for x in (key, value))
    k, v = (build.concat([past, x], 2) if past else x for past, x in ((past_key, k), (past_value, v)))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    past = past_key.shape[2] if past_key else 0
    spelled_out = softcap or any(build.step.outputs[3:])
    # The operator's own causal mask starts at the first key, and spares it half of the work.
    causal = bool(is_causal) and not (past or nonpad_kv_seqlen or spelled_out)
    window = left_window_size, 0 if is_causal and not causal else right_window_size
    allowed = _allowed(build, (q.shape[2], k.shape[2]), past, nonpad_kv_seqlen, window)
    mask = _joined(build, attn_mask and _to_length(build, attn_mask, k.shape[2]), allowed)
    if not spelled_out:
        y = build.call("attention", {"q": q, "k": k, "v": v, "mask": mask}, scale=scale, causal=causal)
        return [_in_form_of(build, y, query), k, v]
    stages = _scores(build, q, _for_each_head(build, k, q.shape[1]), mask, scale, softcap)
    y = matmul(build, stages[-1], _for_each_head(build, v, q.shape[1]))
    return [_in_form_of(build, y, query), k, v, stages[qk_matmul_output_mode]]


def _to_length(build: Builder, mask: Value, keys: int) -> Value:
    """A mask that is too short hides the keys past its end."""
    hidden = build.constant(False if mask.dtype == BOOL else -math.inf, mask.dtype)
    rest = build.expand(hidden, (*mask.shape[:-1], keys - mask.shape[-1]))
    return build.concat([mask, rest], len(mask.shape) - 1)


def _allowed(
    build: Builder, shape: tuple[int, int], past: int, lengths: Value | None, window: tuple[int, int]
) -> Value | None:
    """Which keys each query may see. The last query is at the last valid key. A side of -1 is unbounded."""
    left, right = window
    if lengths is None and left < 0 and (right < 0 or past + right >= shape[1] - 1):
        return None

    def formula(query: Expr, key: Expr, length: Expr | None = None) -> Expr:
        own = query + past if length is None else query + length - shape[0]
        tests = [own - left - 1 < key] * (left >= 0) + [key < own + right + 1] * (right >= 0)
        return reduce(Expr.__and__, tests if length is None else [*tests, key < length])

    grid = [positions(build, shape, axis, np.int64) for axis in (0, 1)]
    return build.map(formula, *grid, *([build.reshape(lengths, (lengths.map.size, 1, 1, 1))] if lengths else []))


def _joined(build: Builder, mask: Value | None, allowed: Value | None) -> Value | None:
    if mask is None or allowed is None:
        return mask or allowed
    return build.map(lambda mask, seen: mask & seen if mask.dtype == BOOL else _masked(mask, seen), mask, allowed)


def _masked(scores: Expr, mask: Expr) -> Expr:
    return select(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask


def _for_each_head(build: Builder, x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    repeated = build.expand(build.reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest))
    return build.reshape(repeated, (batch, heads, *rest))


def _scores(build: Builder, q: Value, k: Value, mask: Value | None, scale: float, softcap: float) -> list[Value]:
    """Scaled, capped, masked, and as weights. A query that sees no key has weights of zero."""
    scaled = build.map(lambda x: x * scale, matmul(build, q, k.permuted((0, 1, 3, 2))))
    capped = build.map(lambda x: apply("tanh", x / softcap) * softcap, scaled) if softcap else scaled
    masked = build.map(_masked, capped, mask) if mask else capped

    def weights(x: Expr) -> Expr:
        return select(apply("equal", apply("reduce_max", x), -math.inf), 0, softmax(x))

    return [scaled, capped, masked, build.map(weights, masked, axes=[3])]


@converts("RotaryEmbedding")
def _rotary_embedding(
    build: Builder,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Each pair is one axis of two, so its other member is read through a view that reverses that axis."""
    heads = _by_heads(build, x, num_heads)
    *outer, size = heads.shape
    turned = rotary_embedding_dim or size
    pair, half = ((turned // 2, 2), (turned // 2, 1)) if interleaved else ((2, turned // 2), (1, turned // 2))
    pairs = build.reshape(build.slice(heads, {3: range(size)[:turned]}), (*outer, *pair))
    partners = build.slice(pairs, {4 if interleaved else 3: range(1, -1, -1)})
    tables = [gather(build, table, position_ids) if position_ids else table for table in (cos_cache, sin_cache)]
    cos, sin = (build.reshape(table, (table.shape[0], 1, table.shape[1], *half)) for table in tables)
    signs = build.constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    y = build.map(lambda x, other, cos, sin, sign: x * cos + other * (sin * sign), pairs, partners, cos, sin, signs)
    rest = build.slice(heads, {3: range(turned, size)})
    return _in_form_of(build, build.concat([build.reshape(y, (*outer, turned)), rest], 3), x)
