"""Scaled dot-product attention as one op, and its gradient as another.

Nothing the size of the scores is saved between the two: the gradient recomputes them, and XLA shares the work
when both are in one program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.registry import lowering
from npujax.precision import Precision

MAX_SCORES = 1 << 26
"""Past this many scores, the queries are taken a block at a time."""


def _weights(scores: Array) -> Array:
    """A softmax that gives zeros, not NaN, for a row that is masked throughout."""
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(scores - jnp.where(jnp.isneginf(peak), 0, peak))
    total = powers.sum(-1, keepdims=True)
    return powers / jnp.where(total == 0, 1, total)


def _per_query_head(x: Array, query: Array) -> Array:
    """Keys or values, repeated for each query head of their group."""
    if x.ndim < 3 or x.shape[-3] == query.shape[-3]:
        return x
    return jnp.repeat(x, query.shape[-3] // x.shape[-3], -3)


@lowering("npujax::attention", precision=Precision.MATMUL, meta=False)
def attention(
    query: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    kept: Array | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Array:
    """`bias` is added to the scores, or is true where they count. `kept` is the dropout mask."""
    keys, values = _per_query_head(keys, query), _per_query_head(values, query)
    *batch, length, width = query.shape
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale

    def attend(first: Array | int, count: int) -> Array:
        def rows(x: Array) -> Array:
            whole = x.ndim < 2 or x.shape[-2] in (1, count)
            return x if whole else lax.dynamic_slice_in_dim(x, first, count, x.ndim - 2)

        scores = jnp.einsum("...qe,...ke->...qk", rows(query), keys) * scale
        if bias is not None and bias.dtype == bool:
            scores = jnp.where(rows(bias), scores, -jnp.inf)
        elif bias is not None:
            scores += rows(bias).astype(scores.dtype)
        if causal:
            visible = jnp.arange(keys.shape[-2]) <= first + jnp.arange(count)[:, None]
            scores = jnp.where(visible, scores, -jnp.inf)
        weights = _weights(scores)
        if kept is not None:
            weights = jnp.where(rows(kept), weights * (1 / (1 - dropout) if dropout < 1 else 0), 0)
        return weights @ values

    block = max(MAX_SCORES // max(math.prod(batch) * keys.shape[-2], 1), 1)
    if length <= block:
        return attend(0, length)
    tail = length % block
    blocks = lax.map(jax.checkpoint(lambda first: attend(first, block)), jnp.arange(0, length - tail, block))
    result = jnp.moveaxis(blocks, 0, -3).reshape(*batch, length - tail, values.shape[-1])
    return jnp.concatenate([result, attend(length - tail, tail)], -2) if tail else result


@lowering("npujax::attention_backward", precision=Precision.MATMUL, meta=False, wide=(3,))
def attention_backward(
    grad: Array,
    query: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    kept: Array | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    for_bias: bool,
) -> Sequence[Array]:
    def forward(q: Array, k: Array, v: Array, b: Array | None = bias) -> Array:
        return attention(q, k, v, b, kept, dropout, causal, scale)

    return list(jax.vjp(forward, query, keys, values, *[bias] * for_bias)[1](grad))
