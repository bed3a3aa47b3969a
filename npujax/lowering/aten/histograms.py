"""Counting values into bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor

from npujax.lowering.aten.reductions import divide, ordered
from npujax.lowering.aten.sorting import bisect
from npujax.lowering.checks import require
from npujax.lowering.domains import expect_float
from npujax.lowering.registry import lowering

Range = Sequence[float] | None


@lowering("npujax::bincount", meta=False)
def tally(index: Array, weights: Array | None, size: int) -> Array:
    """The count, or the total weight, at each index below `size`."""
    amounts = jnp.int64(1) if weights is None else weights
    return jnp.zeros(size, amounts.dtype).at[index.astype(jnp.int64)].add(amounts, mode="drop")


def _span(x: Array, bins: int, given: Range, margin: float) -> tuple[Array, Array]:
    """The outer edges: those given, or the data's. If they coincide, each moves out by `margin`."""
    if bins <= 0:
        raise RuntimeError(f"histogram: bins must be > 0, but got {bins}")
    if given is None and x.size:
        low, high = x.min(), x.max()
        require(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "the range of the input is not finite")
    else:
        given = given or (0, 1)
        if not all(map(math.isfinite, given)):
            raise RuntimeError(f"histogram: range of {list(given)} is not finite")
        if given[0] > given[1]:
            raise RuntimeError(f"histogram: max must be larger than min, but got {list(given)}")
        # As constants, XLA would reassociate them, and move values that lie on an edge to the wrong bin.
        low, high = lax.optimization_barrier(tuple(jnp.asarray(edge, x.dtype) for edge in given))
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _check_span(op: Any, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> None:
    """A range that comes from the data is read at the call, as on a card."""
    if low == high and x.numel() and x.is_floating_point():
        span = [edge.item() for edge in x.aminmax()]
        if not all(map(math.isfinite, span)):
            raise RuntimeError(f"histc: range of {span} is not finite")


@lowering("histc", check=_check_span, static=("min", "max"), meta=False)
def histc(x: Array, bins: int, low: float, high: float) -> Array:
    values = ordered(x).ravel().astype(x.dtype if x.dtype.kind == "f" else jnp.float64)
    start, end = _span(values, bins, None if low == high else (low, high), 1)
    index = jnp.minimum(divide((values - start) * bins, end - start).astype(jnp.int64), bins - 1)
    return tally(jnp.where((values >= start) & (values <= end), index, bins), None, bins).astype(x.dtype)


def _coordinates(points: Array, dimensions: int) -> Array:
    expect_float("histogram", points)
    if points.ndim < 2:
        raise RuntimeError(f"histogramdd: input should have at least 2 dimensions, but got {points.ndim}")
    if points.shape[-1] != dimensions:
        raise RuntimeError(
            "histogramdd: The size of bins must be equal to the innermost dimension of the input"
        )
    return points.reshape(math.prod(points.shape[:-1]), dimensions).T


@lowering("_histogramdd_bin_edges", meta=False)
def bin_edges(points: Array, bins: Sequence[int], *, range: Range) -> list[Array]:
    if range is not None and len(range) != 2 * len(bins):
        raise RuntimeError(f"histogram: range should have {2 * len(bins)} elements, but got {len(range)}")
    edges = []
    for axis, (x, count) in enumerate(zip(_coordinates(points, len(bins)), bins)):
        low, high = _span(x, count, range and range[2 * axis : 2 * axis + 2], 0.5)
        step, i = divide(high - low, count), jnp.arange(count + 1, dtype=x.dtype)
        edges.append(jnp.where(i < (count + 1) // 2, low + step * i, high - step * (count - i)))
    return edges


@lowering("_histogramdd_from_bin_tensors", meta=False)
def from_edges(points: Array, bins: Sequence[Array], *, weight: Array | None, density: bool) -> Array:
    coordinates = _coordinates(points, len(bins))
    if any(edges.ndim != 1 or edges.size < 2 or edges.dtype != points.dtype for edges in bins):
        raise RuntimeError("histogram: bins should be a vector of at least 2 edges, in the input's dtype")
    if weight is not None and (weight.size, weight.dtype) != (coordinates.shape[1], points.dtype):
        raise RuntimeError("histogram: weight should have one element per input value, in the input's dtype")
    shape = tuple(edges.size - 1 for edges in bins)
    index, inside = jnp.zeros(coordinates.shape[1], jnp.int64), jnp.bool_(True)
    for x, edges, count in zip(coordinates, bins, shape):
        index = index * count + bisect(edges[1:-1], x, right=True)
        inside &= (x >= edges[0]) & (x <= edges[-1])
    size = math.prod(shape)
    counts = tally(jnp.where(inside, index, size), None if weight is None else weight.ravel(), size)
    counts = counts.reshape(shape).astype(points.dtype)
    if not density:
        return counts
    return counts / counts.sum() / math.prod(jnp.meshgrid(*map(jnp.diff, bins), indexing="ij", sparse=True))


@lowering("_histogramdd_from_bin_cts", meta=False)
def from_counts(
    points: Array, bins: Sequence[int], *, range: Range, weight: Array | None, density: bool
) -> Array:
    return from_edges(points, bin_edges(points, bins, range=range), weight=weight, density=density)


@lowering("histogram", meta=False)
def histogram(
    x: Array, bins: Array | int, *, range: Range = None, weight: Array | None, density: bool
) -> tuple[Array, Array]:
    if weight is not None and weight.shape != x.shape:
        raise RuntimeError("histogram: weight should have the same shape as the input")
    points = x.reshape(x.size, 1)
    edges = bin_edges(points, [bins], range=range) if isinstance(bins, int) else [bins]
    return from_edges(points, edges, weight=weight, density=density), edges[0]
