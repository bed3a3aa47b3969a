"""Reading by index tensors. `scatter.py` has the writing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.lowering.axes import Link, Shaped, across, broadcast
from npujax.lowering.checks import in_bounds, require
from npujax.lowering.domains import axis_of
from npujax.lowering.registry import Target, lowering
from npujax.precision import Precision

Place = tuple[Array | slice, ...]
"""An index in numpy's sense, whose arrays have been checked and are not negative."""

CHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""Options of `x.at[place]`. XLA never leaves the array, and a failed check voids the result."""

EVERYTHING = slice(None)


def expect_indices(op: str, index: Array, error: type[Exception] = RuntimeError) -> None:
    if index.dtype not in (np.int32, np.int64):
        raise error(f"{op}(): Expected dtype int32 or int64 for index, but got {index.dtype}")


def address_dtype(size: int) -> np.dtype:
    return np.dtype(np.int32 if size < 2**31 else np.int64)


def fetch(x: Array, place: Place) -> Array:
    """JAX refuses to index an empty axis, where torch only refuses each index."""
    if not x.size:
        x = jnp.zeros(
            [n if isinstance(i, slice) else max(n, 1) for n, i in zip(x.shape, _padded(place, x))], x.dtype
        )
    return x.at[place].get(**CHECKED)


def _padded(place: Place, x: Array) -> Place:
    return (*place, *[EVERYTHING] * (x.ndim - len(place)))


def slices(x: Array, dim: int, index: Array, **options: Any) -> Place:
    """Whole slices along one axis, as `index_select` means them."""
    axis = axis_of(x, dim)
    if index.ndim > 1:
        raise IndexError(f"Index is supposed to be a vector, but has size {list(index.shape)}")
    return (*[EVERYTHING] * axis, in_bounds(index.ravel(), x.shape[axis], axis, **options))


def elements(x: Array, dim: int, index: Array) -> Place:
    """One element for each of `index`, as `gather` means them, in the flattened `x`.

    One narrow address for each is far less to write and read than a coordinate for each axis.
    """
    axis, dtype = axis_of(x, dim), address_dtype(x.size)
    grid = list(jnp.indices(index.shape, dtype, sparse=True))
    grid[axis] = in_bounds(index, x.shape[axis], axis, error=RuntimeError).astype(dtype)
    steps = [coordinate * math.prod(x.shape[i + 1 :]) for i, coordinate in enumerate(grid)]
    return (sum(steps[1:], steps[0]),)


def flat_elements(op: str, x: Array, index: Array) -> Place:
    expect_indices(op, index)
    if index.size and not x.size:
        raise IndexError(f"{op}(): tried to index an empty tensor")
    return (in_bounds(index, x.size, 0, wrap=True),)


def advanced(x: Array, indices: Sequence[Array | None]) -> Place:
    """What `x[i, :, j]` means."""
    shapes = [index.shape for index in indices if index is not None]
    try:
        count = math.prod(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
        ) from None

    def checked(axis: int, index: Array) -> Array:
        if count and not x.shape[axis]:
            raise IndexError("index is out of bounds for dimension with size 0")
        return in_bounds(index, x.shape[axis], axis, wrap=True) if count else index

    return tuple(EVERYTHING if index is None else checked(axis, index) for axis, index in enumerate(indices))


def _index_axes(x: Shaped, indices: Sequence[Shaped | None], out: Shaped) -> Iterator[Link]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    yield from (Link([x[axis]], indices=index, wraps=True) for axis, index in given.items())
    if len(given) == len(indices):
        yield from broadcast(given.values(), out, x.ndim - len(given))
    yield from (Link([x[axis], out[axis]]) for axis in range(len(indices) - x.ndim, 0))


@lowering("npujax::index", precision=Precision.EXACT, meta=False, axes=_index_axes)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return fetch(x, advanced(x, indices))


def _lookup_axes(x: Shaped, dim: int, index: Shaped, out: Shaped) -> Iterator[Link]:
    """Of `index_select`, whose index is a vector, and of `gather`, whose index has the result's shape."""
    if x.ndim and index.ndim:
        yield from across(dim, x, out, *[index] * (index.ndim > 1))
        yield Link([x[dim]], indices=index)
        yield Link([index[dim], out[dim]])


@lowering("index_select", precision=Precision.EXACT, meta=False, target=Target.INDEXED, axes=_lookup_axes)
def index_select(x: Array, dim: int, index: Array) -> Array:
    expect_indices("index_select", index)
    rows = jnp.atleast_1d(x)
    # The CPU has a kernel of its own for the second axis, with another exception.
    place = slices(rows, dim, index, error=RuntimeError if axis_of(x, dim) == 1 else IndexError)
    if not x.ndim and index.size != 1:
        raise RuntimeError(
            f"index_select(): Index to scalar can have only 1 value, got {index.size} value(s)"
        )
    if index.size and not rows.shape[dim]:
        raise RuntimeError("index_select(): self indexing axis dim should be positive")
    return fetch(rows, place) if x.ndim else x


@lowering("gather", precision=Precision.EXACT, target=Target.INDEXED, axes=_lookup_axes)
def gather(x: Array, dim: int, index: Array) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return fetch(x.ravel(), elements(x, dim, index))


@lowering("take", precision=Precision.EXACT, meta=False, target=Target.INDEXED)
def take(x: Array, index: Array) -> Array:
    return fetch(x.ravel(), flat_elements("take", x, index))


@lowering("npujax::one_hot", precision=Precision.EXACT, meta=False)
def one_hot(labels: Array, classes: int) -> Array:
    """Ascend takes int32 labels too, and answers in their dtype."""
    message = f"Class values must be non-negative and smaller than num_classes ({classes}), but got {{}}"
    require((labels >= 0) & (labels < classes), RuntimeError, message, labels)
    return (labels[..., None] == jnp.arange(classes)).astype(labels.dtype)
