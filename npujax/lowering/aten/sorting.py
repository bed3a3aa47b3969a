"""Sorting, and what is read off sorted data: order statistics, searches and unique elements.

NaN sorts above every number. Equal elements keep their order, also where torch leaves it open.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.reductions import ordered
from npujax.lowering.axes import broadcast
from npujax.lowering.checks import require
from npujax.lowering.domains import axis_of
from npujax.lowering.registry import Target, lowering
from npujax.precision import Precision

FEW = 16
"""`isin` compares with this many candidates directly, and searches among more."""


def _ordinals(x: Array) -> Array:
    """Integers in the order of `x`, with one value for both zeros and one for every NaN."""
    if ordered(x).dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"i{x.itemsize}"))
    highest = jnp.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(x), highest, jnp.where(bits < 0, -(bits & highest), bits))


def _argsort(x: Array, axis: int = -1, descending: bool = False) -> Array:
    keys = ~_ordinals(x) if descending else _ordinals(x)
    position = lax.broadcasted_iota(jnp.int64, x.shape, axis % x.ndim)
    if keys.itemsize > 4 or x.shape[axis] >> 31:
        return lax.sort((keys, position), axis, is_stable=True)[1]
    # One array sorts several times faster than a pair, and needs no stable algorithm.
    return lax.sort(keys.astype(jnp.int64) << 31 | position, axis, is_stable=False) & (2**31 - 1)


def _take(x: Array, index: Array, axis: int = -1) -> Array:
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds", wrap_negative_indices=False)


@lowering("sort.stable", target=Target.EXACT_DTYPE)
def sort(x: Array, *, dim: int, descending: bool) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    order = _argsort(x, dim, descending)
    return _take(x, order, dim), order


@lowering("topk", target=Target.EXACT_DTYPE)
def topk(x: Array, k: int, dim: int, largest: bool, sorted_: bool) -> tuple[Array, Array]:
    if not x.ndim:  # torch returns it even for k=0.
        return x, jnp.int64(0)
    x = jnp.moveaxis(x, dim, -1)
    if x.dtype == jnp.float32:  # XLA selects these without a full sort, and orders NaNs by their sign.
        score = jnp.where(jnp.isnan(x), jnp.nan, x)
        order = lax.top_k(score if largest else -score, k)[1]
    else:
        order = _argsort(x, descending=largest)[..., :k]
    return jnp.moveaxis(_take(x, order), -1, dim), jnp.moveaxis(order, -1, dim)


def _rows(x: Array, dim: int) -> Array:
    """`x` with the axis that one element is chosen from last."""
    rows = jnp.moveaxis(jnp.atleast_1d(x), axis_of(x, dim), -1)
    if not rows.shape[-1]:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size")
    return rows


@lowering("kthvalue", target=Target.INDEXED)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    rows = _rows(x, dim)
    if not 1 <= k <= rows.shape[-1]:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    index = _argsort(rows)[..., k - 1 : k]
    return _take(rows, index), index


def _median(skip_nan: bool, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    rows = _rows(x, dim)
    numbers = (~jnp.isnan(rows)).sum(-1, keepdims=True)
    rank = jnp.maximum(numbers - 1, 0) // 2
    index = _take(_argsort(rows), rank if skip_nan else jnp.where(numbers < rows.shape[-1], numbers, rank))
    return _take(rows, index), index


def _median_of_all(skip_nan: bool, x: Array) -> Array:
    if x.size:
        return _median(skip_nan, x.ravel(), 0)[0]
    # The CPU casts NaN to the dtype.
    return jnp.asarray(jnp.nan if x.dtype.kind == "f" else jnp.iinfo(x.dtype).min * (x.itemsize >= 4))


for _name, _skip_nan in ("median", False), ("nanmedian", True):
    lowering(f"{_name}.dim")(functools.partial(_median, _skip_nan))
    lowering(f"{_name}.default")(functools.partial(_median_of_all, _skip_nan))


@lowering("mode")
def mode(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The smallest of the most frequent values, at its last position."""
    values, order = sort(_rows(x, dim), dim=-1, descending=False)
    last = values.ndim - 1
    position = lax.broadcasted_iota(jnp.int64, values.shape, last)
    run_start = lax.cummax(jnp.where(values != jnp.roll(values, 1, last), position, 0), last)
    best = jnp.argmax(position - run_start, last, keepdims=True)
    return _take(values, best), _take(order, best)


def bisect(edges: Array, x: Array, *, right: bool) -> Array:
    """Where each of `x` belongs in `edges`, along the last axis of both. NaN belongs at the end."""
    size = edges.shape[-1]

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        edge = _take(edges, jnp.minimum(middle, size - 1))
        before = (low == high) | (edge > x if right else edge >= x)
        return jnp.where(before, low, middle + 1), jnp.where(before, middle, high)

    start = jnp.zeros(x.shape, jnp.int64)
    return lax.fori_loop(0, size.bit_length(), halve, (start, start + size))[0] if size and x.size else start


@lowering("searchsorted", precision=Precision.COMPARE, keep=("sorter",), meta=False)
def searchsorted(
    edges: Array, x: Array, *, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    if side not in (None, "left", "right"):
        raise RuntimeError(f"searchsorted(): side can only be 'left' or 'right' but got {side}")
    if right and side == "left":
        raise RuntimeError("searchsorted(): side and right can't be set to opposites")
    if not edges.ndim or (edges.ndim > 1 and edges.shape[:-1] != x.shape[:-1]):
        raise RuntimeError(
            "searchsorted(): boundaries should have 1 dimension, or match the input in all but the last, "
            f"but got boundaries {list(edges.shape)} and input {list(x.shape)}"
        )
    if sorter is not None:
        if sorter.shape != edges.shape or sorter.dtype != jnp.int64:
            raise RuntimeError("searchsorted(): sorter must be a long tensor of the size of the boundaries")
        require((sorter >= 0) & (sorter < edges.shape[-1]), RuntimeError, "sorter index out of range")
        edges = jnp.take_along_axis(edges, sorter, -1)
    found = bisect(ordered(edges), x.ravel() if edges.ndim == 1 else x, right=right or side == "right")
    return found.reshape(x.shape).astype(jnp.int32 if out_int32 else jnp.int64)


@lowering("bucketize", precision=Precision.COMPARE, meta=False)
def bucketize(x: Array, edges: Array, *, out_int32: bool, right: bool) -> Array:
    if edges.ndim != 1:
        raise RuntimeError(f"bucketize(): boundaries tensor must be 1 dimension, but got dim({edges.ndim})")
    return searchsorted(edges, x, out_int32=out_int32, right=right, side=None, sorter=None)


@lowering("isin.Tensor_Tensor", precision=Precision.COMPARE, axes=lambda x, out, **_: broadcast([x], out))
def isin(x: Array, candidates: Array, *, invert: bool) -> Array:
    x, candidates = x.ravel(), candidates.ravel()
    if candidates.size <= FEW:
        return (x[:, None] == candidates).any(-1) ^ invert
    keys, table = _ordinals(x), lax.sort(_ordinals(candidates), is_stable=False)
    nearest = _take(table, bisect(table[:-1], keys, right=False))
    return ((nearest == keys) & ~jnp.isnan(x)) ^ invert


def _lexical_order(rows: Array) -> Array:
    """One stable sort per column, the last first: a comparator over all columns would grow with the data."""
    if rows.shape[1] == 1:
        return _argsort(rows[:, 0])

    def refine(order: Array, column: Array) -> tuple[Array, None]:
        return order[_argsort(column[order])], None

    return lax.scan(refine, jnp.arange(len(rows), dtype=jnp.int64), rows.T, reverse=True)[0]


@lowering("npujax::unique", meta=False)
def unique(x: Array, consecutive: bool) -> tuple[Array, Array, Array, Array]:
    """The distinct slices of `x`, each slice's group, the groups' sizes, and their number.

    The slices and sizes are padded to the length of `x`.
    """
    rows, position = x.reshape(len(x), -1), jnp.arange(len(x), dtype=jnp.int64)
    order = position if consecutive else _lexical_order(rows)
    rows = rows if consecutive else rows[order]
    group = jnp.cumsum(jnp.pad((rows[1:] != rows[:-1]).any(1), (1, 0)), dtype=jnp.int64)
    first = jnp.full_like(position, len(x) - 1).at[group].min(order)
    inverse = group if consecutive else jnp.zeros_like(group).at[order].set(group, unique_indices=True)
    return x[first], inverse, jnp.zeros_like(group).at[group].add(1), group[-1] + 1
