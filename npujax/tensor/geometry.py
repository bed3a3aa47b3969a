"""Sizes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

Shape = tuple[int, ...]
Geometry = tuple[torch.dtype, Shape, Shape]
"""A dtype, sizes and strides. A plain tuple, because one is built and compared for every operand."""


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


def contiguous(dtype: torch.dtype, shape: Sequence[int]) -> Geometry:
    stride = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        stride[axis] = stride[axis + 1] * max(shape[axis + 1], 1)
    return dtype, tuple(shape), tuple(stride)


def flat(dtype: torch.dtype, nbytes: int) -> Geometry:
    dtype = torch.uint8 if nbytes % dtype.itemsize else dtype
    return dtype, (nbytes // dtype.itemsize,), (1,)


@functools.lru_cache(maxsize=4096)
def extent(geometry: Geometry) -> int:
    """The bytes from the first element to the end of the last."""
    dtype, shape, stride = geometry
    return 0 if 0 in shape else dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, stride)))


@functools.lru_cache(maxsize=4096)
def memory_order(geometry: Geometry) -> Shape | None:
    """The axes from outermost to innermost, or None if the elements leave gaps or overlap."""
    _, shape, stride = geometry
    if 0 in shape:
        return tuple(range(len(shape)))
    moving = [axis for axis, n in enumerate(shape) if n > 1]
    ranked = sorted(moving, key=lambda axis: -stride[axis])
    for i, axis in enumerate(ranked):
        if stride[axis] != math.prod(shape[inner] for inner in ranked[i + 1 :]):
            return None
    placed = dict(zip(moving, ranked))
    return tuple(placed.get(axis, axis) for axis in range(len(shape)))


def fills(geometry: Geometry, nbytes: int) -> bool:
    """Whether such a tensor has each byte of such a storage exactly once."""
    return extent(geometry) == nbytes and memory_order(geometry) is not None
