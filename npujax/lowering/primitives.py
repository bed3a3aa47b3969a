"""The IR's own ops, which the passes and the device insert."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.axes import Fill, elementwise
from npujax.lowering.checks import flag_overflow
from npujax.lowering.registry import primitive
from npujax.precision import compute_dtype, is_float

_elementwise = functools.partial(primitive, axes=elementwise)


def cast(x: Array, dtype: Any) -> Array:
    """A conversion that rounds and wraps as torch's does."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return lax.convert_element_type(x, dtype)  # Still drops JAX's weak type.
    if dtype.kind == "b":
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = x.astype(jnp.int64)
    return x.astype(compute_dtype(dtype)).astype(dtype)


def tangent(x: Array) -> Array:
    """For `lax.tan`, XLA takes this quotient in some tiers and calls the C library in others."""
    return lax.tan(x) if jnp.iscomplexobj(x) else lax.sin(x) / lax.cos(x)


@primitive
def convert(x: Array, *, out: Type) -> Array:
    return cast(x, out.dtype)


@primitive
def fence(x: Array) -> Array:
    """The same fp16 values, by a route that LLVM cannot follow: one NaN becomes another. XLA's barriers end earlier."""
    bits = lax.min(lax.bitcast_convert_type(x, jnp.uint16), np.uint16(0xFFFE))
    return lax.bitcast_convert_type(bits, x.dtype)


@primitive
def round_hf32(x: Array, bits: int) -> Array:
    """Keep `bits` mantissa bits, to nearest with ties away from zero."""
    dropped = 23 - bits
    raw = lax.bitcast_convert_type(x, jnp.uint32)
    rounded = (raw + (1 << (dropped - 1))) >> dropped << dropped
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type(rounded, jnp.float32))


@_elementwise
def saturate(x: Array) -> Array:
    flag_overflow(~jnp.isfinite(x))
    return jnp.nan_to_num(x)


@_elementwise
def zeros(*, out: Type) -> Array:
    return jnp.zeros(out.shape, out.dtype)


@primitive
def unstack(x: Array) -> tuple[Array, ...]:
    return jnp.unstack(x)


@_elementwise
def broadcast(x: Array, *, out: Type) -> Array:
    return jnp.broadcast_to(x, out.shape)


@primitive
def conjugate(x: Array) -> Array:
    return jnp.conj(x)


@primitive
def negate(x: Array) -> Array:
    return -x


@primitive
def reshape(x: Array, *, out: Type) -> Array:
    return x.reshape(out.shape)


@primitive
def transpose(x: Array, order: tuple[int, ...]) -> Array:
    return x.transpose(order)


@primitive
def pad(x: Array, *, out: Type) -> Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, out.shape)])


@primitive
def crop(x: Array, *, out: Type) -> Array:
    return lax.slice(x, (0,) * x.ndim, out.shape)


@primitive
def fill_padding(x: Array, length: Array, axis: int, fill: Fill) -> Array:
    if fill is Fill.LAST:
        filler = lax.dynamic_slice_in_dim(x, length - 1, 1, axis, allow_negative_indices=False)
    elif fill is Fill.LOWEST and x.dtype.kind != "b":
        filler = jnp.array(-np.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min, x.dtype)
    else:
        filler = jnp.zeros((), x.dtype)
    return lax.select(
        lax.broadcasted_iota(jnp.int64, x.shape, axis) < length, x, jnp.broadcast_to(filler, x.shape)
    )


@primitive
def confine(index: Array, length: Array, capacity: int, wraps: bool) -> Array:
    """Positions along a padded axis. One that lies outside its true length ends up outside its capacity."""
    position = jnp.where(index < 0, index + length, index) if wraps else index
    return jnp.where((position >= 0) & (position < length), position, capacity).astype(index.dtype)


@primitive
def zero_padding(x: Array, shape: tuple[int, ...], ragged: tuple[tuple[int, int, int], ...]) -> Array:
    x = x.reshape(shape)
    for outer, inner, length in ragged:
        block, lane = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (outer, inner))
        x = jnp.where(block * shape[inner] + lane < length, x, jnp.zeros_like(x))
    return x
