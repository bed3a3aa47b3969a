"""Ops that copy, fill or rearrange, and compute nothing."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from npujax.graph import Type
from npujax.lowering.primitives import cast
from npujax.lowering.registry import lowering, pointwise
from npujax.precision import Precision


@lowering("clone", "_to_copy", precision=Precision.EXACT)
def copy(x: Array) -> Array:
    return x


@lowering("fill", precision=Precision.EXACT, shape_only=("self",))
def fill(x: Type, value: Array) -> Array:
    if value.ndim:
        raise RuntimeError(f"fill_ only supports a 0-dimension value tensor, but got one with {value.ndim}")
    return jnp.broadcast_to(cast(value, x.dtype), x.shape)


@lowering("zero", precision=Precision.EXACT, shape_only=("self",))
def zero(x: Type) -> Array:
    return jnp.zeros(x.shape, x.dtype)


@pointwise("masked_fill", precision=Precision.EXACT)
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


@lowering("cat", precision=Precision.EXACT)
def cat(tensors: tuple[Array, ...], dim: int, *, out: Type) -> Array:
    return jnp.concatenate([cast(x, out.dtype) for x in tensors if x.size], dim)
