"""Selecting by a mask or by counts. Where data decides a size, the device reads it and passes it in."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.lowering.aten.factories import segment_ids
from npujax.lowering.aten.indexing import EVERYTHING, address_dtype, expect_indices, fetch
from npujax.lowering.aten.scatter import expect_broadcast
from npujax.lowering.checks import require
from npujax.lowering.registry import lowering
from npujax.precision import Precision

_exact = {"precision": Precision.EXACT, "meta": False}


def _ranks(mask: Array) -> Array:
    """For each element of the flattened mask, how many before it are set."""
    ones = mask.ravel().astype(address_dtype(mask.size))
    return lax.cumsum(ones) - ones


def _compact(x: Array, mask: Array, size: int) -> Array:
    """The first `size` elements under the mask, followed by zeros if there are fewer."""
    packed = jnp.zeros(size, x.dtype)
    if not size or not x.size:
        return packed
    return packed.at[jnp.where(mask.ravel(), _ranks(mask), size)].set(x.ravel(), mode="drop")


def _is_set(x: Array) -> Array:
    """By bits for floats, since XLA's comparisons take denormals for zero."""
    if x.dtype in (np.float32, np.float64, jnp.bfloat16):
        return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}")) << 1 != 0
    return x != 0


@lowering("npujax::count", **_exact)
def count(x: Array) -> Array:
    return _is_set(x).sum(dtype=jnp.int64)


@lowering("nonzero_static", **_exact)
def nonzero_static(x: Array, *, size: int, fill_value: int) -> Array:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    if not x.size or not x.ndim:
        return jnp.full((size, x.ndim), fill_value, jnp.int64)
    positions = _compact(jnp.arange(x.size, dtype=address_dtype(x.size)), _is_set(x), size)
    coordinates = jnp.stack(jnp.unravel_index(positions, x.shape), 1).astype(jnp.int64)
    return jnp.where(jnp.arange(size)[:, None] < count(x), coordinates, fill_value)


@lowering("npujax::masked_select", **_exact)
def masked_select(x: Array, mask: Array, size: int) -> Array:
    return _compact(x, mask, size)


@lowering("masked_scatter", **_exact)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    if mask.dtype != bool:
        raise RuntimeError(f"masked_scatter only supports boolean masks, but got {mask.dtype}")
    if source.dtype != x.dtype:
        raise RuntimeError(
            f"masked_scatter: self and source must have one dtype, but got {x.dtype} and {source.dtype}"
        )
    try:
        x, mask = jnp.broadcast_arrays(x, mask)
    except ValueError:
        raise RuntimeError(
            f"masked_scatter: a mask of size {list(mask.shape)} does not match the size {list(x.shape)}"
        ) from None
    require(count(mask) <= source.size, RuntimeError, "Number of elements of source < number of ones in mask")
    return jnp.where(mask, fetch(source.ravel(), (_ranks(mask),)).reshape(x.shape), x)


@lowering("masked_scatter_backward", **_exact)
def masked_scatter_backward(grad: Array, mask: Array, sizes: tuple[int, ...]) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    return _compact(grad, mask, math.prod(sizes)).reshape(sizes)


def mask_put(x: Array, axis: int, mask: Array, values: Array, reduce: str) -> Array:
    """`x[:, mask] = values`, for a mask that starts at `axis`. It needs no count from the host."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    rows = values.shape[-len(after) - 1] if values.ndim > len(after) else 1
    expect_broadcast(values, (*before, rows, *after))
    values = jnp.broadcast_to(values, (*before, rows, *after))
    if rows != 1:
        message = f"shape mismatch: value tensor has {rows} rows, but the mask selects {{}}"
        require(count(mask) == rows, RuntimeError, message, count(mask))
        values = fetch(values, (*[EVERYTHING] * axis, _ranks(mask)))
    merged = x.reshape(*before, mask.size, *after)
    new = merged + values if reduce == "add" else values
    return jnp.where(mask.reshape(mask.size, *[1] * len(after)), new, merged).reshape(x.shape)


lowering("npujax::mask_replace", **_exact)(mask_put)
lowering("npujax::mask_add", meta=False)(mask_put)


@lowering("npujax::total_repeats", **_exact)
def total_repeats(repeats: Array) -> Array:
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    expect_indices("repeat_interleave", repeats)
    require(repeats >= 0, RuntimeError, "repeats can not be negative")
    return repeats.sum(dtype=jnp.int64)


@lowering("npujax::repeat_interleave", **_exact)
def repeat_interleave(repeats: Array, size: int) -> Array:
    total = total_repeats(repeats)
    require(total == size, RuntimeError, f"output_size is {size}, but the repeats add up to {{}}", total)
    return segment_ids(lax.cumsum(repeats) - repeats, size) if size else repeats[:0]
