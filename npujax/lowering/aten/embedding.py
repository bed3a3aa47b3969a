"""Embedding tables, and bags of their rows."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from npujax.lowering.aten.factories import segment_ids
from npujax.lowering.aten.indexing import expect_indices, fetch
from npujax.lowering.aten.scatter import store
from npujax.lowering.axes import broadcast
from npujax.lowering.checks import in_bounds, require
from npujax.lowering.registry import lowering
from npujax.precision import Precision

SUM, MEAN, MAX = range(3)


def _rows(
    op: str, weight: Array, indices: Array, error: type[Exception] = IndexError, wrap: bool = False
) -> Array:
    if weight.ndim != 2:
        raise RuntimeError(f"{op}: 'weight' must be 2-D, but has size {list(weight.shape)}")
    expect_indices(op, indices)
    return in_bounds(indices, len(weight), 0, error=error, wrap=wrap)


def _add_rows(rows: Array, targets: Array, length: int) -> Array:
    """Sum the rows by target. A target of `length` or more drops its row."""
    sums = jnp.zeros((length, *rows.shape[1:]), rows.dtype)
    return sums.at[targets].add(rows, mode="drop") if length else sums


def _counts(targets: Array, length: int) -> Array:
    return _add_rows(jnp.ones_like(targets), targets, length)


def _per(rows: Array, counts: Array) -> Array:
    return rows / jnp.maximum(counts, 1).astype(rows.dtype)[:, None]


@lowering(
    "embedding",
    precision=Precision.EXACT,
    meta=False,
    axes=lambda indices, out, **_: broadcast([indices], out, 1),
)
def embedding(weight: Array, indices: Array, padding_idx: int, by_frequency: bool, sparse: bool) -> Array:
    return fetch(weight, (_rows("embedding", weight, indices),))


@lowering("embedding_dense_backward", meta=False)
def embedding_backward(
    grad: Array, indices: Array, length: int, padding_idx: int, by_frequency: bool
) -> Array:
    targets = jnp.where(indices == padding_idx, length, indices).ravel()
    sums = _add_rows(grad.reshape(indices.size, grad.shape[-1]), targets, length)
    return _per(sums, _counts(targets, length)) if by_frequency else sums


@lowering("embedding_renorm", meta=False)
def embedding_renorm(weight: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    place = (_rows("embedding_renorm", weight, indices.ravel(), wrap=True),)
    rows = fetch(weight, place)
    norms = jnp.linalg.norm(rows, norm_type, axis=1, keepdims=True)
    return store(weight, place, jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


def _largest(rows: Array, indices: Array, bags: Array, sizes: Array) -> tuple[Array, Array]:
    """Each bag's maxima, and the first of its indices that has each."""
    shape, filled = (len(sizes), rows.shape[1]), sizes[:, None] > 0
    if not len(rows) or not len(sizes):
        return jnp.zeros(shape, rows.dtype), jnp.zeros(shape, indices.dtype)
    maxima = jnp.full(shape, -jnp.inf, rows.dtype).at[bags].max(rows, mode="drop")
    reached = (rows == fetch(maxima, (bags,))) | jnp.isnan(rows)
    positions = jnp.where(reached, jnp.arange(len(rows))[:, None], len(rows))
    first = jnp.full(shape, len(rows)).at[bags].min(positions, mode="drop")
    return jnp.where(filled, maxima, 0), jnp.where(filled, fetch(indices, (first,)), 0)


@lowering("_embedding_bag", "_embedding_bag_forward_only", meta=False)
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Array, Array, Array, Array]:
    """The results behind the first have the sizes that torch's meta function gives for an accelerator."""
    expect_indices("embedding_bag", offsets)
    if indices.ndim != 1 or offsets.ndim != 1 or len(offsets) < include_last_offset:
        raise RuntimeError(
            "embedding_bag: indices and offsets must be 1-D, and include_last_offset needs an offset"
        )
    if scales is not None and (mode != SUM or scales.shape != indices.shape or scales.dtype != weight.dtype):
        raise RuntimeError(
            "embedding_bag: per_sample_weights needs mode='sum', the input's size and the weight's dtype"
        )
    require(offsets[:1] == 0, RuntimeError, "offsets[0] has to be 0, but got {}", offsets[:1])
    require(
        offsets <= len(indices), RuntimeError, f"offset {{}} is beyond the {len(indices)} indices", offsets
    )
    rows = fetch(weight, (_rows("embedding_bag", weight, indices, RuntimeError),))
    dtype, length = jnp.promote_types(indices.dtype, offsets.dtype), len(offsets) - include_last_offset
    indices, offsets = indices.astype(dtype), offsets.astype(dtype)
    owners = segment_ids(offsets, len(indices)) if len(indices) else indices
    bags = jnp.where(indices == padding_idx, length, owners)
    sizes = _counts(bags, length)
    if mode == MAX:
        result, winners = _largest(rows, indices, bags, sizes)
    else:
        result, winners = (
            _add_rows(rows if scales is None else rows * scales[:, None], bags, length),
            indices[:0],
        )
    result = _per(result, sizes) if mode == MEAN else result
    return result, owners, jnp.pad(sizes, (0, int(include_last_offset))), winners


def _by_index(grad: Array, owners: Array) -> Array:
    """The gradient of each index's bag. Indices behind the last offset are in none."""
    return jnp.where((owners < len(grad))[:, None], fetch(grad, (owners,)), 0)


@lowering("_embedding_bag_dense_backward", meta=False)
def embedding_bag_backward(
    grad: Array,
    indices: Array,
    owners: Array,
    sizes: Array,
    winners: Array,
    length: int,
    by_frequency: bool,
    mode: int,
    scales: Array | None,
    padding_idx: int,
) -> Array:
    sizes = sizes[: len(grad)]
    if mode == MAX:
        place = (winners, jnp.arange(grad.shape[1]))
        return store(
            jnp.zeros((length, grad.shape[1]), grad.dtype), place, jnp.where(sizes[:, None], grad, 0), "add"
        )
    rows = _by_index(_per(grad, sizes) if mode == MEAN else grad, owners)
    rows = rows if scales is None else rows * scales[:, None]
    return embedding_backward(rows, indices, length, padding_idx, by_frequency)


@lowering("_embedding_bag_per_sample_weights_backward", meta=False)
def embedding_bag_scales_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, owners: Array, mode: int, padding_idx: int
) -> Array:
    products = (_by_index(grad, owners) * fetch(weight, (indices,))).sum(1)
    return jnp.where(indices == padding_idx, 0, products)
