"""Reductions over consecutive runs of an axis."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.sorting import bisect
from npujax.lowering.checks import require
from npujax.lowering.domains import axis_of
from npujax.lowering.registry import lowering

_SCATTERS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("multiply", 1),
    **dict.fromkeys(("max", "amax"), ("max", -math.inf)),
    **dict.fromkeys(("min", "amin"), ("min", math.inf)),
}
"""For each reduction, the scatter that performs it and its identity."""


class _Segments:
    """Which segment each element is in. The axes before the reduced one have segments of their own."""

    def __init__(self, data: Array, lengths: Array | None, offsets: Array | None, dim: int) -> None:
        axis = axis_of(data, dim)
        if offsets is None:
            if lengths is None:
                raise RuntimeError("segment_reduce(): Either lengths or offsets must be defined")
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        if offsets.ndim != axis + 1 or offsets.shape[:-1] != data.shape[:axis] or offsets.dtype.kind != "i":
            raise RuntimeError(
                f"segment_reduce(): lengths or offsets must be integers whose last dimension is axis {axis}"
            )
        count, outer = offsets.shape[-1] - 1, data.shape[: axis + 1]
        segment = bisect(offsets, lax.broadcasted_iota(offsets.dtype, outer, axis), right=True) - 1
        leading = jnp.indices(outer, jnp.int64, sparse=True)[:-1]
        self.index = (*leading, jnp.where(segment < 0, count, segment))
        self.shape = (*data.shape[:axis], count, *data.shape[axis + 1 :])
        self.lengths = jnp.expand_dims(jnp.diff(offsets), tuple(range(axis + 1, data.ndim)))

    def collect(self, x: Array, reduce: str, initial: Array | None = None) -> Array:
        if reduce not in _SCATTERS:
            raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
        scatter, identity = _SCATTERS[reduce]
        start = jnp.full(self.shape, identity if initial is None else initial, x.dtype)
        return getattr(start.at[self.index], scatter)(x, mode="drop")

    def spread(self, x: Array) -> Array:
        """Each element's segment's value, or 0 if it is in none."""
        return x.at[self.index].get(mode="fill", fill_value=0)

    def total(self, marked: Array) -> Array:
        """How many are marked in each element's segment."""
        return self.spread(self.collect(marked.astype(jnp.int32), "sum"))


@lowering("segment_reduce", meta=False)
def segment_reduce(
    data: Array,
    reduce: str,
    *,
    lengths: Array | None,
    indices: Array | None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Array | None,
) -> Array:
    if indices is not None or data.dtype.kind != "f":
        raise NotImplementedError("segment_reduce() takes floating point data, with lengths or offsets")
    segments = _Segments(data, lengths, offsets, axis)
    if lengths is not None and offsets is None and not unsafe:
        require(lengths >= 0, RuntimeError, "lengths contains negative value!")
        require(lengths.sum(-1) == data.shape[axis], RuntimeError, "lengths must sum to the size of the axis")
    result = segments.collect(data, reduce, initial)
    if reduce != "mean":
        return result
    return result / (segments.lengths if initial is None else jnp.maximum(segments.lengths, 1))


@lowering("_segment_reduce_backward", meta=False)
def segment_reduce_backward(
    grad: Array,
    result: Array,
    data: Array,
    reduce: str,
    *,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Array | None,
) -> Array:
    if not grad.size:
        return jnp.zeros_like(data)
    segments = _Segments(data, lengths, offsets, axis)
    grad = segments.spread(grad / segments.lengths if reduce == "mean" else grad)
    if reduce in ("sum", "mean"):
        return grad
    nan = jnp.isnan(data)
    if reduce == "prod":
        zero = data == 0
        factors = jnp.where(zero | nan, 1, data)
        others = segments.spread(segments.collect(factors, "prod", initial)) / factors
        others = jnp.where(segments.total(zero) > zero, 0, others)
        return grad * jnp.where(segments.total(nan) > nan, jnp.nan, others)
    chosen = nan | (data == segments.spread(result))
    # torch shares only a positive gradient among ties.
    return jnp.where(chosen, jnp.where(grad > 0, grad / segments.total(chosen), grad), 0)
