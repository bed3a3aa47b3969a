"""Gathers and scatters."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from npujax.lowering.checks import in_bounds
from npujax.lowering.registry import lowering
from npujax.precision import Precision


@lowering("index_select", precision=Precision.EXACT)
def index_select(x: Array, dim: int, index: Array) -> Array:
    x = jnp.atleast_1d(x)
    return jnp.take(x, in_bounds(index.ravel(), x.shape[dim], dim), dim, mode="clip")


@lowering("gather", precision=Precision.EXACT)
def gather(x: Array, dim: int, index: Array) -> Array:
    x, index = jnp.atleast_1d(x, index)
    x = x[tuple(slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(index.shape))]
    return jnp.take_along_axis(x, in_bounds(index, x.shape[dim], dim, error=RuntimeError), dim, mode="clip")
