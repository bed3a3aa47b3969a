"""Tensors made from numbers alone. Lengths are static, and the numbers are run-time arguments."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.lowering.aten.arithmetic import quotient
from npujax.lowering.axes import sized_by
from npujax.lowering.primitives import cast
from npujax.lowering.registry import lowering
from npujax.precision import Precision, compute_dtype

_NUMBERS = ("start", "end", "step", "base")
_factory = {"precision": Precision.EXACT, "meta": False, "runtime": _NUMBERS, "keep": _NUMBERS}


@lowering("npujax::arange", axes=sized_by("length"), **_factory)
def arange(start: Array, step: Array, length: int, dtype: np.dtype) -> Array:
    exact = jnp.int64 if dtype.kind in "iu" else jnp.float64
    return cast(cast(start, exact) + cast(step, exact) * jnp.arange(length, dtype=exact), dtype)


def _between(start: Array, end: Array, steps: int) -> Array:
    """Each half counts from its own end, so that both ends are exact."""
    if steps == 1:
        return start[None]
    i, step = jnp.arange(steps), quotient(end - start, steps - 1)
    ahead, behind = i.astype(step.dtype), (steps - 1 - i).astype(step.dtype)
    return jnp.where(i < steps // 2, start + step * ahead, end - step * behind)


@lowering("npujax::linspace", **_factory)
def linspace(start: Array, end: Array, steps: int, dtype: np.dtype) -> Array:
    wide = jnp.float64 if dtype.kind in "iub" else compute_dtype(dtype)
    start, end = (cast(cast(x, dtype), wide) for x in (start, end))
    return cast(_between(start, end, steps), dtype)


@lowering("npujax::logspace", **_factory)
def logspace(start: Array, end: Array, steps: int, base: Array, dtype: np.dtype) -> Array:
    wide = jnp.complex128 if dtype.kind == "c" else jnp.float64
    start, end = (cast(cast(x, dtype) if steps > 1 else x, wide) for x in (start, end))
    return cast(cast(base, wide) ** _between(start, end, steps), dtype)


@lowering("npujax::kaiser_window", **_factory)
def kaiser_window(length: int, periodic: bool, beta: float, dtype: np.dtype) -> Array:
    if length <= 1:
        return jnp.ones(length, dtype)
    x = _between(jnp.float64(-1), jnp.float64(1), length + periodic)[:length]
    return cast(jnp.i0(beta * jnp.sqrt(1 - x * x)) / jnp.i0(beta), dtype)


@lowering("npujax::eye", **_factory)
def eye(rows: int, columns: int, dtype: np.dtype) -> Array:
    return jnp.eye(rows, columns, dtype=dtype)


@lowering("npujax::triangle_indices", **_factory)
def triangle_indices(rows: int, columns: int, offset: int, upper: bool, dtype: np.dtype) -> Array:
    edge = np.clip(np.arange(rows) + offset + (not upper), 0, columns)
    lengths = columns - edge if upper else edge
    total = int(lengths.sum())
    if not total:
        return jnp.zeros((2, 0), dtype)
    starts = np.cumsum(lengths) - lengths
    row = segment_ids(jnp.asarray(starts), total)
    column = jnp.arange(total) - jnp.asarray(starts - edge * upper)[row]
    return jnp.stack([row, column]).astype(dtype)


def segment_ids(starts: Array, length: int) -> Array:
    """For each position, the last of the segments that start at or before it."""
    return jnp.zeros(length, starts.dtype).at[starts].add(1, mode="drop").cumsum(dtype=starts.dtype) - 1
