"""Sampling planes and volumes at the points of a grid, and the grids of affine maps."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from npujax.lowering.aten.resampling import cubic_centre, cubic_lobe
from npujax.lowering.registry import lowering


class Interpolation(enum.IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class Padding(enum.IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


def _confined(place: Array, size: int, padding: Padding, align_corners: bool) -> Array:
    """Written with `where`, so that the derivative at each kink is the one that torch picks."""
    if padding is Padding.ZEROS:
        return place
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding is Padding.REFLECTION and span:
        distance = jnp.where(place < low, low - place, place - low) % (2 * span)
        place = low + jnp.where(distance <= span, distance, 2 * span - distance)
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _neighbours(
    coordinate: Array, size: int, mode: Interpolation, padding: Padding, align_corners: bool
) -> tuple[Array, Array]:
    """The places that each point reads along one axis, and their weights, both along a new last axis."""
    place = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    place = place[..., None]
    if mode is not Interpolation.CUBIC:
        place = _confined(place, size, padding, align_corners)
    if mode is Interpolation.NEAREST:
        return jnp.round(place), jnp.ones_like(place)
    below = jnp.floor(place)
    t = place - below
    if mode is Interpolation.LINEAR:
        return below + jnp.arange(2, dtype=t.dtype), jnp.concatenate([1 - t, t], -1)
    places = _confined(below + jnp.arange(-1, 3, dtype=t.dtype), size, padding, align_corners)
    return places, jnp.concatenate(
        [cubic_lobe(1 + t), cubic_centre(t), cubic_centre(1 - t), cubic_lobe(2 - t)], -1
    )


def _check(x: Array, grid: Array, mode: int, padding: int) -> None:
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise RuntimeError(
            f"grid_sampler: a grid of size {list(grid.shape)} does not fit an input of size {list(x.shape)}"
        )
    if 0 in x.shape[2:]:
        raise RuntimeError(f"grid_sampler: expected non-empty spatial dimensions, but got {list(x.shape)}")
    if x.dtype != grid.dtype or not jnp.issubdtype(x.dtype, jnp.floating):
        raise RuntimeError(f"grid_sampler: expected one floating dtype, but got {x.dtype} and {grid.dtype}")
    if mode not in range(3 if rank == 2 else 2) or padding not in range(3):
        raise RuntimeError(f"grid_sampler: {rank}-D sampling has no mode {mode} with padding mode {padding}")


@lowering("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback", meta=False)
def grid_sample(x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    _check(x, grid, mode, padding)
    batch, channels, *sizes = x.shape
    points = grid.reshape(batch, math.prod(grid.shape[1:-1]), len(sizes))
    # Each spatial axis adds an axis of neighbours. A grid lists its coordinates innermost first.
    index, weight, inside = jnp.int32(0), jnp.ones((), x.dtype), jnp.bool_(True)
    for dim, size in enumerate(sizes):
        found = _neighbours(points[..., -1 - dim], size, Interpolation(mode), Padding(padding), align_corners)
        places, shares = (jnp.expand_dims(each, range(2, 2 + dim)) for each in found)
        within = (places >= 0) & (places < size)
        index = index[..., None] * size + jnp.where(within, places, 0).astype(jnp.int32)
        weight, inside = weight[..., None] * shares, inside[..., None] & within
    rows = jnp.moveaxis(x, 1, -1).reshape(batch, math.prod(sizes), channels)
    values = jax.vmap(lambda rows, index: jnp.take(rows, index, 0, mode="clip"))(rows, index)
    y = (jnp.where(inside[..., None], values, 0) * weight[..., None]).sum(range(2, index.ndim))
    return jnp.moveaxis(y.reshape(*grid.shape[:-1], channels), -1, 1)


@lowering(
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "_grid_sampler_2d_cpu_fallback_backward",
    meta=False,
)
def grid_sample_backward(grad: Array, x: Array, grid: Array, *options: Any) -> tuple[Array | None, Array]:
    mode, padding, align_corners, *output_mask = options
    y, pull_back = jax.vjp(lambda x, grid: grid_sample(x, grid, mode, padding, align_corners), x, grid)
    if (grad.shape, grad.dtype) != (y.shape, y.dtype):
        raise RuntimeError(
            f"grid_sampler_backward: expected grad_output of {y.dtype} and size {list(y.shape)}, but got "
            f"{grad.dtype} and {list(grad.shape)}"
        )
    grad_x, grad_grid = pull_back(grad)
    return None if output_mask and not output_mask[0][0] else grad_x, grad_grid


@lowering("affine_grid_generator", meta=False)
def affine_grid(theta: Array, shape: Sequence[int], align_corners: bool) -> Array:
    rank = len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
        raise RuntimeError(
            f"affine_grid_generator: theta of size {list(theta.shape)} does not fit the size {list(shape)}"
        )
    theta = jnp.expand_dims(theta, range(1, 1 + rank))
    grid = theta[..., -1]
    for dim, size in enumerate(reversed(shape[2:])):
        ticks = jnp.arange(1 - size, size, 2, dtype=theta.dtype) / max(size - align_corners, 1)
        grid += ticks.reshape(size, *[1] * (dim + 1)) * theta[..., dim]
    return grid
