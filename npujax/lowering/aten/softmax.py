"""Softmax, its logarithm, its masked forms, and their gradients."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.axes import Fill, along
from npujax.lowering.domains import axis_of, on_floats
from npujax.lowering.registry import lowering
from npujax.precision import Precision

_ATTENTION_MASK, _PADDING_MASK = 0, 1


def _axis(x: Array, dim: int | None) -> int | None:
    """The last axis by default. A 0-d tensor has none, though torch lets it be called 0 or -1."""
    axis = axis_of(x, -1 if dim is None else dim)
    return axis if x.ndim else None


def _total(x: Array, dim: int | None) -> Array:
    return x.sum(_axis(x, dim), keepdims=True)


def _peak(x: Array, dim: int | None) -> Array:
    return x.max(_axis(x, dim), keepdims=True, initial=-jnp.inf)


@lowering("_softmax", axes=along(Fill.LOWEST))
@on_floats
def softmax(x: Array, dim: int | None, half_to_float: bool = False) -> Array:
    weights = lax.exp(x - _peak(x, dim))
    return weights / _total(weights, dim)


@lowering("_softmax_backward_data")
def softmax_backward(grad: Array, y: Array, dim: int | None, input_dtype: Any = None) -> Array:
    return y * (grad - _total(grad * y, dim))


@lowering("_log_softmax", axes=along(None))
@on_floats
def log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    shifted = x - _peak(x, dim)
    return shifted - lax.log(_total(lax.exp(shifted), dim))


@lowering("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    return grad - lax.exp(y) * _total(grad, dim)


@lowering("_safe_softmax", axes=along(Fill.LOWEST), precision=Precision.PROMOTE)
def safe_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    """Zeros, and not NaN, for a row that is masked throughout."""
    return jnp.where(_peak(x, dim) == -jnp.inf, 0, softmax(x, dim))


def _spread(mask: Array, x: Array, mask_type: int | None = None) -> Array:
    """The mask, ready to broadcast. A 2-D one goes with attention scores of [batch, head, query, key]."""
    if mask.dtype != bool:
        raise RuntimeError(f"_masked_softmax: the mask should be a boolean tensor, not {mask.dtype}")
    if mask.shape == x.shape:
        return mask
    if x.ndim == 4 and mask_type == _ATTENTION_MASK and mask.shape == x.shape[2:]:
        return mask
    if x.ndim == 4 and mask_type == _PADDING_MASK and mask.shape == (x.shape[0], x.shape[3]):
        return mask[:, None, None]
    raise RuntimeError(
        f"_masked_softmax: a mask of type {mask_type} and shape {list(mask.shape)} does not fit an input of "
        f"shape {list(x.shape)}"
    )


@lowering("_masked_softmax", meta=False)
@on_floats
def masked_softmax(x: Array, mask: Array, dim: int | None, mask_type: int | None) -> Array:
    return softmax(jnp.where(_spread(mask, x, mask_type), -jnp.inf, x), dim)


@lowering("_masked_softmax_backward", meta=False)
def masked_softmax_backward(grad: Array, y: Array, mask: Array, dim: int | None) -> Array:
    mask = _spread(mask, y)
    return jnp.where(mask, 0, softmax_backward(jnp.where(mask, 0, grad), y, dim))
