"""Running sums, products and extremes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.reductions import ordered
from npujax.lowering.axes import Fill, along
from npujax.lowering.domains import axis_of
from npujax.lowering.registry import Target, lowering
from npujax.precision import Precision


@lowering("cumsum", axes=along(Fill.ZERO), precision=Precision.PROMOTE, target=Target.GIVES_DTYPE)
def cumsum(x: Array, dim: int) -> Array:
    return jnp.cumsum(jnp.atleast_1d(x), dim)


@lowering("cumprod", precision=Precision.PROMOTE, target=Target.GIVES_DTYPE)
def cumprod(x: Array, dim: int) -> Array:
    return jnp.cumprod(jnp.atleast_1d(x), dim)


@lowering("logcumsumexp", "_logcumsumexp", meta=False)
def logcumsumexp(x: Array, dim: int) -> Array:
    axis = axis_of(x, dim)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise NotImplementedError(f"logcumsumexp is not implemented for {x.dtype}")
    return lax.cumlogsumexp(jnp.atleast_1d(x), axis).reshape(x.shape)


def _records(extremes: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    """The running extreme, and the last position that reached it. NaN beats every number."""
    axis = axis_of(x, dim)
    x = jnp.atleast_1d(ordered(x).astype(jnp.uint8) if x.dtype == bool else ordered(x))
    best = extremes(x, axis)
    position = lax.broadcasted_iota(jnp.int64, x.shape, axis)
    return best, lax.cummax(jnp.where((x == best) | jnp.isnan(x), position, 0), axis)


lowering("cummax", target=Target.EXACT_DTYPE)(functools.partial(_records, lax.cummax))
lowering("cummin", target=Target.EXACT_DTYPE)(functools.partial(_records, lax.cummin))
