"""Ops that copy, fill, rearrange or assert, and compute nothing."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.axes import Link, Shaped, across, elementwise, sized_by
from npujax.lowering.checks import require
from npujax.lowering.domains import axis_of
from npujax.lowering.primitives import cast
from npujax.lowering.registry import Target, lowering, pointwise
from npujax.precision import Precision

Ints = tuple[int, ...]


@lowering("clone", precision=Precision.EXACT, axes=elementwise)
def copy(x: Array) -> Array:
    return x


def filler(op: str, value: Array, dtype: np.dtype) -> Array:
    if value.ndim:
        raise RuntimeError(
            f"{op} only supports a 0-dimensional value tensor, but got tensor with {value.ndim} dimension(s)"
        )
    return cast(value, dtype)


@lowering(
    "fill",
    axes=sized_by("x"),
    precision=Precision.EXACT,
    shape_only=("self",),
    meta=False,
    target=Target.MAY_REPEAT,
)
def fill(x: Type, value: Array) -> Array:
    return jnp.broadcast_to(filler("fill_", value, x.dtype), x.shape)


@lowering(
    "zero",
    axes=sized_by("x"),
    precision=Precision.EXACT,
    shape_only=("self",),
    meta=False,
    target=Target.MAY_REPEAT,
)
def zero(x: Type) -> Array:
    return jnp.zeros(x.shape, x.dtype)


@pointwise("masked_fill", precision=Precision.EXACT, target=Target.MAY_REPEAT)
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    if value.dtype.kind == "c" and x.dtype.kind not in "cb":
        require(
            value.imag == 0, RuntimeError, f"value cannot be converted to type {x.dtype} without overflow"
        )
    return jnp.where(mask, filler("masked_fill_", value, x.dtype), x)


def _cat_axes(tensors: tuple[Shaped, ...], dim: int, out: Shaped) -> Iterator[Link]:
    first, *rest = (x for x in tensors if 0 not in x.shape)
    yield from across(dim, out, first, *rest)
    if rest and first.shape[dim] == 1 < rest[-1].shape[dim]:
        yield Link([rest[-1][dim], out[dim]])
    elif first.shape[dim] > 1:
        yield Link([first[dim], out[dim]], tell=bool(rest))


@lowering("cat", precision=Precision.EXACT, target=Target.APART, axes=_cat_axes)
def cat(tensors: tuple[Array, ...], dim: int, *, out: Type, filled: Array | None = None) -> Array:
    parts = [cast(x, out.dtype) for x in tensors if x.size]
    if filled is None:
        whole = jnp.concatenate(parts, dim)  # Longer than the result, if the last part is padded.
        return whole if whole.shape == out.shape else lax.slice(whole, (0,) * out.ndim, out.shape)
    tail = jnp.concatenate(parts[1:], dim)
    return lax.dynamic_update_slice_in_dim(
        parts[0], tail, filled, dim % out.ndim, allow_negative_indices=False
    )


@lowering("flip", precision=Precision.EXACT)
def flip(x: Array, dims: Ints) -> Array:
    return jnp.flip(jnp.atleast_1d(x), dims)


@lowering("roll", precision=Precision.EXACT, meta=False)
def roll(x: Array, shifts: Ints, dims: Ints) -> Array:
    if not shifts:
        raise RuntimeError("roll: `shifts` required")
    if len(shifts) != (len(dims) or 1):
        raise RuntimeError(f"roll: shifts and dimensions must align. shifts: {len(shifts)}, dims:{len(dims)}")
    if not x.size:
        return x
    if dims and not x.ndim:
        raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
    return jnp.roll(x, shifts, [axis_of(x, dim) for dim in dims] or None)


@lowering("repeat", precision=Precision.EXACT, meta=False)
def repeat(x: Array, repeats: Ints) -> Array:
    if len(repeats) < x.ndim or min(repeats, default=0) < 0:
        raise RuntimeError(
            f"repeat: expected a non-negative count for each of {x.ndim} dimensions, but got {list(repeats)}"
        )
    return jnp.tile(x, repeats)


def _diagonals(x: Array) -> Array:
    """The diagonal that each element of the matrices lies on."""
    return lax.broadcasted_iota(jnp.int64, x.shape[-2:], 1) - lax.broadcasted_iota(jnp.int64, x.shape[-2:], 0)


@lowering("tril", axes=elementwise, precision=Precision.EXACT, runtime=("diagonal",), keep=("diagonal",))
def tril(x: Array, diagonal: Array | int) -> Array:
    return jnp.where(_diagonals(x) <= diagonal, x, jnp.zeros_like(x))


@lowering("triu", axes=elementwise, precision=Precision.EXACT, runtime=("diagonal",), keep=("diagonal",))
def triu(x: Array, diagonal: Array | int) -> Array:
    return jnp.where(_diagonals(x) >= diagonal, x, jnp.zeros_like(x))


@lowering("npujax::assert_async", precision=Precision.EXACT, meta=False)
def assert_async(condition: Array, message: str) -> tuple[()]:
    if condition.size != 1:
        raise RuntimeError(f"Boolean value of Tensor with {condition.size} values is ambiguous")
    require(condition != 0, RuntimeError, message.replace("{", "{{").replace("}", "}}"))
    return ()
