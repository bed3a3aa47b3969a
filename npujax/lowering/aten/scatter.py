"""Writing by index tensors. Ops that only replace are EXACT, and those that reduce round once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.lowering.aten.indexing import (
    CHECKED,
    Place,
    advanced,
    elements,
    expect_indices,
    fetch,
    flat_elements,
    slices,
)
from npujax.lowering.aten.movement import filler
from npujax.lowering.axes import Fill, Link, Shaped
from npujax.lowering.domains import axis_of
from npujax.lowering.registry import Target, lowering
from npujax.precision import Precision

_METHODS = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "multiply"),
    **dict.fromkeys(("amax", "max"), "max"),
    **dict.fromkeys(("amin", "min"), "min"),
    "replace": "set",
}


def _identity(method: str, dtype: np.dtype) -> float:
    if method in ("add", "multiply"):
        return int(method == "multiply")
    low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return low if method == "max" else high


def store(x: Array, place: Place, new: Any, reduce: str = "replace", include_self: bool = True) -> Array:
    method = _METHODS[reduce]
    if not x.size:
        return x
    if x.dtype == bool and method != "set":
        return store(x.astype(jnp.int32), place, jnp.asarray(new, jnp.int32), reduce, include_self) != 0
    if not include_self:
        x = store(x, place, _identity(method, x.dtype))
    x = getattr(x.at[place], method)(new, **CHECKED)
    if reduce != "mean":
        return x
    counted = [
        n if axis < len(place) and not isinstance(place[axis], slice) else 1 for axis, n in enumerate(x.shape)
    ]
    counts = jnp.maximum(store(jnp.full(counted, int(include_self), jnp.int64), place, 1, "add"), 1)
    return x // counts.astype(x.dtype) if x.dtype.kind in "iu" else x / counts.astype(x.dtype)


def _scatter(x: Array, dim: int, index: Array, source: Array, *reduction: Any) -> Array:
    if not index.size:
        return x
    x, index = jnp.atleast_1d(x, index)
    if source.ndim:
        source = lax.slice(source, (0,) * source.ndim, index.shape)
    return store(x.ravel(), elements(x, dim, index), source, *reduction)


def _scatter_axes(dim: int, index: Shaped, source: Shaped, **_: Any) -> list[Link]:
    """Padding makes the last write again."""
    alike = index.ndim and source.shape == index.shape
    return [Link([index[dim], source[dim]], Fill.LAST)] if alike else []


@lowering(
    "scatter.src", "scatter.value", precision=Precision.EXACT, target=Target.INDEXED, axes=_scatter_axes
)
def scatter(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(x, dim, index, source)


@lowering("scatter_add", "scatter.reduce", "scatter.value_reduce", target=Target.INDEXED)
def scatter_combine(x: Array, dim: int, index: Array, source: Array, *, reduce: str = "add") -> Array:
    return _scatter(x, dim, index, source, reduce)


@lowering("scatter_reduce.two", target=Target.INDEXED)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    return _scatter(x, dim, index, source, reduce, include_self)


@lowering("index_add", target=Target.INDEXED)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Array | int) -> Array:
    x, source = jnp.atleast_1d(x, source)
    plain = isinstance(alpha, int)
    # Where it can, the CPU hands the work to `scatter_add`, which has another exception.
    handed_on = plain and x.ndim > 1 and dim % x.ndim in (0, x.ndim - 1) and index.dtype == np.int64
    place = slices(x, dim, index, error=RuntimeError if handed_on else IndexError)
    return store(x, place, source if plain else source * alpha, "add")


@lowering("index_reduce", target=Target.INDEXED)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    x, source = jnp.atleast_1d(x, source)
    return store(x, slices(x, dim, index), source, reduce, include_self)


@lowering("index_copy", precision=Precision.EXACT, meta=False, target=Target.INDEXED)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    """Ascend takes int32 indices, which torch's checks refuse."""
    rows, new = jnp.atleast_1d(x, source)
    place, axis = slices(rows, dim, index), axis_of(x, dim)
    expect_indices("index_copy", index)
    if rows.ndim != new.ndim or new.shape[axis] != index.size:
        raise IndexError(
            f"index_copy(): a source of size {list(source.shape)} has not {index.size} slices like self's"
        )
    if x.dtype != source.dtype or new.shape != (*rows.shape[:axis], index.size, *rows.shape[axis + 1 :]):
        raise RuntimeError(
            f"index_copy(): self and source must have one dtype and equal slices, but got {x.dtype}"
            f"{list(x.shape)} and {source.dtype}{list(source.shape)} along dimension {axis}"
        )
    return store(rows, place, new).reshape(x.shape)


@lowering("index_fill", precision=Precision.EXACT, meta=False, target=Target.MAY_REPEAT)
def index_fill(x: Array, dim: int, index: Array, value: Array) -> Array:
    expect_indices("index_fill", index, IndexError)
    if index.ndim > 1:
        raise RuntimeError("index_fill(): Index has to be a vector/scalar")
    rows = jnp.atleast_1d(x)
    place = slices(rows, axis_of(x, dim), index, wrap=True)
    return store(rows, place, filler("index_fill", value, x.dtype)).reshape(x.shape)


@lowering("put", meta=False, target=Target.INDEXED)
def put(x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    place = flat_elements("put", x, index.ravel())
    if source.dtype != x.dtype:
        raise RuntimeError(
            f"put(): self and source must have the same dtype, but got {x.dtype} and {source.dtype}"
        )
    if source.size != index.size:
        raise IndexError(f"put(): source has {source.size} elements, but index has {index.size}")
    return store(x.ravel(), place, source.ravel(), "add" if accumulate else "replace").reshape(x.shape)


def expect_broadcast(values: Array, shape: Sequence[int]) -> None:
    if values.ndim > len(shape) or any(n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1])):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )


def index_put(x: Array, indices: Sequence[Array | None], values: Array, reduce: str) -> Array:
    place = advanced(x, indices)
    expect_broadcast(values, jax.eval_shape(lambda: fetch(x, place)).shape)
    return store(x, place, values, reduce)


lowering("npujax::index_replace", precision=Precision.EXACT, meta=False)(index_put)
lowering("npujax::index_add", meta=False)(index_put)
