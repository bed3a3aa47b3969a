"""Windows along one axis: what pooling and resampling, forward and backward, are made of.

Both are separable, so each treats one spatial axis after another. An output reads a short run of inputs, one
gather for each tap. Runs only ever move forward, so the outputs that read one input are a run too, and a
gradient is a gather as well, where a scatter would be serial. With channels last, gathers move whole rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")

MAX_UNROLLED_TAPS = 8


class Windows(NamedTuple):
    """Output `o` reads the inputs `first[o]` to `last[o]`, inclusive: none, if `last[o]` is the smaller."""

    first: np.ndarray
    last: np.ndarray
    step: int = 1
    weights: np.ndarray | None = None
    """By output and tap. None stands for ones."""

    @property
    def counts(self) -> np.ndarray:
        return np.maximum((self.last - self.first) // self.step + 1, 0)

    @property
    def taps(self) -> int:
        return int(self.counts.max(initial=1))

    def transposed(self, size: int) -> Windows:
        """For each of `size` inputs, the outputs that read it. Only for a step of 1."""
        inputs = np.arange(size)
        readers = Windows(
            np.searchsorted(self.last, inputs), np.searchsorted(self.first, inputs, "right") - 1
        )
        if self.weights is None:
            return readers
        outputs = np.minimum(readers.first[:, None] + np.arange(readers.taps), len(self.first) - 1)
        taps = np.clip(inputs[:, None] - self.first[outputs], 0, self.weights.shape[1] - 1)
        return readers._replace(weights=self.weights[outputs, taps])


def channels_last(x: Array, rank: int) -> Array:
    """With or without a batch dimension. The spatial axes become `spatial_axes(rank)`."""
    return jnp.moveaxis(x, -rank - 1, -1)


def channels_first(x: Array, rank: int) -> Array:
    return jnp.moveaxis(x, -1, -rank - 1)


def spatial_axes(rank: int) -> range:
    return range(-rank - 1, -1)


def along(values: Array | np.ndarray, axis: int) -> Array:
    """A vector, shaped to broadcast along a negative axis."""
    return jnp.asarray(values).reshape(-1, *[1] * (-axis - 1))


def take(x: Array, index: Array | np.ndarray, axis: int) -> Array:
    return jnp.take(x, index.astype(np.int32), axis, mode="clip")


def fold(tap: Callable[[int], T], combine: Callable[[T, T], T], taps: int) -> T:
    """Combine the taps in order: as one fused expression if they are few, and in a loop if not."""
    if taps <= MAX_UNROLLED_TAPS:
        return functools.reduce(combine, map(tap, range(taps)))
    return lax.fori_loop(1, taps, lambda t, total: combine(total, tap(t)), tap(0))


def _sum_along(x: Array, windows: Windows, axis: int) -> Array:
    def tap(t: int) -> Array:
        term = take(x, t + windows.first, axis)
        if (weights := windows.weights) is not None:
            term *= along(weights[:, t] if isinstance(t, int) else jnp.asarray(weights)[:, t], axis)
        if (windows.counts == windows.taps).all():
            return term
        return jnp.where(along(t < windows.counts, axis), term, jnp.zeros((), x.dtype))

    return fold(tap, jnp.add, windows.taps)


def window_sums(
    x: Array, windows: Sequence[Windows], after_each: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Weighted sums over the last axes of a channels-first array, with one `Windows` for each."""
    rank = len(windows)
    x = channels_last(x, rank)
    for axis, each in reversed(list(zip(spatial_axes(rank), windows))):
        x = after_each(_sum_along(x, each, axis))
    return channels_first(x, rank)


def window_sums_backward(grad: Array, windows: Sequence[Windows], shape: Sequence[int]) -> Array:
    """The adjoint of `window_sums` for an input of this shape."""
    return window_sums(grad, [each.transposed(size) for each, size in zip(windows, shape[-len(windows) :])])
