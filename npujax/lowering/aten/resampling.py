"""Interpolation to a new size: nearest, linear and cubic, and their antialiased forms.

Each mode is a table of windows and weights that depends on sizes alone. The tables are worked out in the
precision that torch uses, since a last bit there decides which neighbour is the nearest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.lowering.aten.windows import Windows, window_sums, window_sums_backward
from npujax.lowering.registry import lowering

Values = TypeVar("Values", np.ndarray, Array)

Filter = Callable[[np.ndarray], np.ndarray]
"""The weight of an input, from its distance."""


class Axis(NamedTuple):
    inputs: int
    outputs: int
    factor: float | None
    """The caller's scale factor, which the sizes are a rounding of."""
    align_corners: bool
    real: type[np.floating]

    @property
    def pitch(self) -> np.floating:
        """The distance between outputs, in inputs."""
        if self.align_corners:
            return self.real(self.inputs - 1) / self.real(self.outputs - 1 or np.inf)
        if self.factor is not None and self.factor > 0:
            return self.real(1 / self.factor)
        return self.real(self.inputs) / self.real(self.outputs)

    def places(self, offset: float) -> np.ndarray:
        return (np.arange(self.outputs, dtype=self.real) + offset) * self.pitch

    def picking(self, places: np.ndarray) -> Windows:
        index = np.minimum(places.astype(np.int64), self.inputs - 1)
        return Windows(index, index)


def triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def cubic_centre(distance: Values, a: float = -0.75) -> Values:
    """Keys' cubic convolution kernel, up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_lobe(distance: Values, a: float = -0.75) -> Values:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    return np.where(distance <= 1, cubic_centre(distance, a), cubic_lobe(np.minimum(distance, 2), a))


def lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)


def _nearest(axis: Axis) -> Windows:
    return axis.picking(axis.places(0))


def _nearest_by_size(axis: Axis) -> Windows:
    """Where a size stays or doubles, some of torch's kernels ignore the factor."""
    return _nearest(axis._replace(factor=None) if axis.outputs in (axis.inputs, 2 * axis.inputs) else axis)


def _nearest_exact(axis: Axis) -> Windows:
    return axis.picking(axis.places(0.5))


def _interpolating(weigh: Filter, radius: int, axis: Axis) -> Windows:
    """The filter at its own width, with the edge repeated beyond the input."""
    if axis.inputs == axis.outputs and (radius == 1 or axis.pitch == 1):
        return axis.picking(np.arange(axis.outputs))
    places = axis.places(0) if axis.align_corners else axis.places(0.5) - 0.5
    below = np.minimum(np.floor(places), axis.inputs - 1)
    offsets = np.arange(1 - radius, 1 + radius, dtype=axis.real)
    index = np.clip(below[:, None] + offsets, 0, axis.inputs - 1).astype(np.int64)
    shares = weigh(np.abs(np.clip(places - below, 0, 1)[:, None] - offsets))
    weights = np.zeros_like(shares)
    np.add.at(weights, (np.arange(axis.outputs)[:, None], index - index[:, :1]), shares)
    return Windows(index[:, 0], index[:, -1], weights=weights)


def _antialiasing(weigh: Filter, radius: int, axis: Axis) -> Windows:
    """The filter stretched to the outputs' spacing, and normalised over the part inside the input."""
    if axis.inputs == axis.outputs:
        return axis.picking(np.arange(axis.outputs))
    centres, stretch = axis.places(0.5), max(float(axis.pitch), 1)
    first = np.maximum((centres - radius * stretch + 0.5).astype(np.int64), 0)
    windows = Windows(first, np.minimum((centres + radius * stretch + 0.5).astype(np.int64), axis.inputs) - 1)
    index = first[:, None] + np.arange(windows.taps)
    weights = weigh(np.abs(index + 0.5 - centres[:, None]) / stretch) * (index <= windows.last[:, None])
    totals = weights.sum(1, keepdims=True)
    return windows._replace(weights=(weights / np.where(totals, totals, 1)).astype(axis.real))


Mode = Callable[[Axis], Windows]

_PICKING: tuple[Mode, ...] = (_nearest, _nearest_by_size, _nearest_exact)
_linear = functools.partial(_interpolating, triangle, 1)
_MODES: dict[str, Mode] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": functools.partial(_interpolating, cubic, 2),
    "_upsample_bilinear2d_aa": functools.partial(_antialiasing, triangle, 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiasing, functools.partial(cubic, a=-0.5), 2),
    "_upsample_lanczos2d_aa": functools.partial(_antialiasing, lanczos, 3),
}


def _windows(
    mode: Mode, dtype: np.dtype, inputs: Sequence[int], outputs: Sequence[int], options: Sequence[Any]
) -> list[Windows]:
    align_corners, *factors = (False, *options) if mode in _PICKING else options
    real = np.float64 if dtype in (np.float64, np.complex128) else np.float32
    return [mode(Axis(n, m, factor, align_corners, real)) for n, m, factor in zip(inputs, outputs, factors)]


def upsample(mode: Mode, x: Array, size: Sequence[int], *options: Any) -> Array:
    if mode is _nearest and len(size) == 2 and sum(size) <= 128:  # torch's kernel for small images.
        mode = _nearest_by_size
    windows = _windows(mode, x.dtype, x.shape[2:], size, options)
    if mode in _PICKING or jnp.issubdtype(x.dtype, jnp.inexact):
        return window_sums(x, windows)
    if x.dtype != jnp.uint8:
        raise NotImplementedError(f"interpolation, other than nearest, is not implemented for {x.dtype}")
    # As in torch and Pillow, pixels are rounded after each axis.
    return window_sums(x.astype(jnp.float32), windows, lambda x: jnp.clip(jnp.floor(x + 0.5), 0, 255))


def upsample_backward(
    mode: Mode, grad: Array, size: Sequence[int], shape: Sequence[int], *options: Any
) -> Array:
    mode = _nearest_by_size if mode is _nearest else mode
    return window_sums_backward(grad, _windows(mode, grad.dtype, shape[2:], size, options), shape)


for _name, _mode in _MODES.items():
    lowering(f"{_name}.default")(functools.partial(upsample, _mode))
    lowering(f"{_name}_backward.default")(functools.partial(upsample_backward, _mode))
