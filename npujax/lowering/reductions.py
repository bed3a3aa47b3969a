"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from npujax.lowering.registry import lowering
from npujax.precision import Precision

Dims = Sequence[int] | int | None


def axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """torch's `dim`: None or an empty list means all, and a 0-d tensor may be reduced along 0 or -1."""
    dims = (dims,) if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in dims) if dims and x.ndim else tuple(range(x.ndim))


@lowering("sum.dim_IntList", precision=Precision.PROMOTE)
def sum_(x: Array, dims: Dims, keepdim: bool) -> Array:
    return x.sum(axes(x, dims))


@lowering("mean.dim", precision=Precision.PROMOTE)
def mean(x: Array, dims: Dims, keepdim: bool) -> Array:
    return x.mean(axes(x, dims))


@lowering("var_mean.correction", static=("correction",))
def var_mean(x: Array, dims: Dims, *, correction: float | None) -> tuple[Array, Array]:
    over = axes(x, dims)
    centre = x.mean(over, keepdims=True)
    freedom = math.prod(x.shape[axis] for axis in over) - (1 if correction is None else correction)
    return jnp.square(jnp.abs(x - centre)).sum(over) / max(freedom, 0), centre


@lowering("var.correction", static=("correction",))
def var(x: Array, dims: Dims, *, correction: float | None) -> Array:
    return var_mean(x, dims, correction=correction)[0]


@lowering("argmax")
def argmax(x: Array, dim: int | None, keepdim: bool) -> Array:
    return jnp.argmax(jnp.atleast_1d(x), dim)
