"""Scaled dot-product attention as one op, and its gradient as another.

Nothing the size of the scores is saved between the two: the gradient recomputes them, and XLA shares the work
when both are in one program.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from npujax.lowering.axes import labelled
from npujax.lowering.registry import Dtypes, Typed, lowering
from npujax.precision import Precision

_OPERANDS = """Tensor query, Tensor keys, Tensor values, Tensor? bias, Tensor? kept, float dropout, bool causal,
    float? scale"""
_DIFFERENTIABLE = ("query", "keys", "values", "bias")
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


def _in_pieces(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any,
    kept: Any,
    p: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """The same function from ops that autograd can differentiate any number of times."""
    if query.ndim > 2:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores.where(bias, -math.inf) if bias.dtype is torch.bool else scores + bias
    if causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
    return (weights if kept is None else weights * kept * (1 / (1 - p) if p < 1 else 0)) @ value


def _gradients(cotangents: dict[int, Tensor], wanted: list[tuple[str, None]], /, **arguments: Any) -> Any:
    names = [name for name, _ in wanted]
    if not torch.is_grad_enabled():
        found = torch.ops.npujax.attention_backward.default(
            cotangents[0], *arguments.values(), "bias" in names
        )
        return [found[_DIFFERENTIABLE.index(name)] for name in names]
    # An alias for each role, or a tensor that is both query and key would get its gradient twice.
    arguments |= {name: arguments[name].view_as(arguments[name]) for name in names}
    result = _in_pieces(*arguments.values())
    return torch.autograd.grad(result, [arguments[name] for name in names], cotangents[0], create_graph=True)


@lowering(
    schema=f"npujax::attention({_OPERANDS}) -> Tensor",
    grad=_gradients,
    meta=lambda query, values: query.new_empty((*query.shape[:-1], values.shape[-1])),
    precision=Precision.MATMUL,
    axes=labelled(query="q_", keys="k_", values="k_", bias="qk", kept="qk", out="q_", tell="k"),
)
def attention(
    query: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    kept: Array | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    filled: Array | None = None,
) -> Array:
    """`bias` is added to the scores, or is true where they count. `kept` is the dropout mask."""
    keys, values = _per_query_head(keys, query), _per_query_head(values, query)
    *batch, length, width = query.shape
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale

    def attend(first: Array | int, count: int) -> Array:
        def rows(x: Array) -> Array:
            shared = x.ndim < 2 or x.shape[-2] in (1, count)
            return x if shared else lax.dynamic_slice_in_dim(x, first, count, x.ndim - 2)

        scores = jnp.einsum("...qe,...ke->...qk", rows(query), keys) * scale
        if bias is not None and bias.dtype == bool:
            scores = jnp.where(rows(bias), scores, -jnp.inf)
        elif bias is not None:
            scores += rows(bias).astype(scores.dtype)
        if causal:
            visible = jnp.arange(keys.shape[-2]) <= first + jnp.arange(count)[:, None]
            scores = jnp.where(visible, scores, -jnp.inf)
        if filled is not None:
            scores = jnp.where(jnp.arange(keys.shape[-2]) < filled, scores, -jnp.inf)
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


@lowering(
    schema=f"npujax::attention_backward(Tensor grad, {_OPERANDS}, bool for_bias) -> Tensor[]",
    meta=lambda for_bias, **x: [x[name].new_empty(x[name].shape) for name in _DIFFERENTIABLE[: 3 + for_bias]],
    forwards=attention,
    precision=Precision.MATMUL,
)
def attention_backward(grad: Array, for_bias: bool, dtypes: Dtypes, **arguments: Any) -> list[Typed]:
    primals = {name: arguments[name] for name in _DIFFERENTIABLE[: 3 + for_bias]}
    (gradients,) = jax.vjp(lambda primals: attention(**arguments | primals), primals)[1](grad)
    return [Typed(gradients[name], dtypes[name]) for name in primals]
