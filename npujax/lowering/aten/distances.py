"""Distances between all pairs of rows, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.reductions import p_norm
from npujax.lowering.registry import lowering

BLOCK = 1 << 22
"""The most coordinate differences that exist at once, unless a single row has more."""


def _by_rows(fn: Callable[..., Array], others: Array, *matrices: Array) -> Array:
    """Map `fn` over the matrices' rows, each of which it sets against all of `others`."""
    rows = [jnp.moveaxis(matrix, -2, 0) for matrix in matrices]
    step = max(BLOCK // max(others.size, 1), 1)
    if step >= len(rows[0]):
        return jax.vmap(fn, out_axes=-2)(*rows)
    return jnp.moveaxis(lax.map(lambda row: fn(*row), rows, batch_size=step), 0, -2)


def _same_batch(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in matrices]


@lowering("_cdist_forward")
def cdist(x: Array, y: Array, p: float, compute_mode: int | None = None) -> Array:
    x, y = _same_batch(x, y)
    return _by_rows(lambda row: p_norm(row[..., None, :] - y, p, (-1,)), y, x)


@lowering("_euclidean_dist")
def euclidean_dist(x: Array, y: Array) -> Array:
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :]
    return jnp.sqrt(jnp.maximum(squares - 2 * (x @ y.mT), 0))


def _slope(difference: Array, distance: Array, p: float) -> Array:
    """The gradient of a p-norm. It is 0 where it does not exist."""
    size, sign = jnp.abs(difference), jnp.sign(difference)
    if p in (0, 1):
        return sign * p
    if p == math.inf:  # `distance` may have been rounded to half.
        return sign * (size == size.max(-1, keepdims=True, initial=0))
    slope = difference / distance if p == 2 else sign * (size / distance) ** (p - 1)
    return jnp.where((size == 0) | (distance == 0), 0, slope)


@lowering("_cdist_backward", meta=False)
def cdist_backward(grad: Array, x: Array, y: Array, p: float, distances: Array) -> Array:
    grad, x, y, distances = _same_batch(grad, x, y, distances)

    def pull(row: Array, weight: Array, distance: Array) -> Array:
        return (weight[..., None] * _slope(row[..., None, :] - y, distance[..., None], p)).sum(-2)

    return _by_rows(pull, y, x, grad, distances)


def _pair_numbers(n: int) -> Array:
    """Where `pdist` puts each pair of `n` rows. The diagonal is past the end."""
    i, j = jnp.indices((n, n), jnp.int64, sparse=True)
    low, high = jnp.minimum(i, j), jnp.maximum(i, j)
    return jnp.where(i == j, n * n, low * (2 * n - low - 1) // 2 + high - low - 1)


@lowering("_pdist_forward")
def pdist(x: Array, p: float) -> Array:
    n = len(x)
    return jnp.zeros(n * (n - 1) // 2, x.dtype).at[_pair_numbers(n)].set(cdist(x, x, p), mode="drop")


@lowering("_pdist_backward")
def pdist_backward(grad: Array, x: Array, p: float, distances: Array) -> Array | None:
    if not grad.size:
        return None
    grad, distances = (v.at[_pair_numbers(len(x))].get(mode="fill", fill_value=0) for v in (grad, distances))
    return cdist_backward(grad, x, x, p, distances)
