"""Average and max pooling, over sliding, adaptive and fractional windows, and unpooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.aten.windows import (
    Windows,
    along,
    channels_first,
    channels_last,
    fold,
    spatial_axes,
    take,
    window_sums,
    window_sums_backward,
)
from npujax.lowering.checks import require
from npujax.lowering.domains import expect_float
from npujax.lowering.registry import lowering

Ints = Sequence[int]
Reader = tuple[Callable[[Array, int], Array], int]
"""What takes one tap of every window along an axis, and the number of taps."""


def _ranked(*names: str, **options: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a function that takes the number of spatial axes first, for names with `{}` in its place."""

    def decorate(fn: Callable[..., Any]) -> None:
        for rank in (2, 3):
            lowering(*(name.format(rank) for name in names), **options)(functools.partial(fn, rank))

    return decorate


def _each(values: Ints | int, rank: int) -> Ints:
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * rank if len(values) == 1 else values


def _sliding(
    sizes: Ints, counts: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints | int = 1
) -> list[Windows]:
    """`counts` windows along each axis, less the taps that fall on padding."""
    windows = []
    options = (_each(values, len(sizes)) for values in (kernel, stride or kernel, padding, dilation))
    for size, count, taps, step, margin, gap in zip(sizes, counts, *options):
        start = np.arange(count) * step - margin
        end = np.minimum(start + (taps - 1) * gap, size - 1)
        windows.append(Windows(np.where(start < 0, start % gap, start), end - (end - start) % gap, gap))
    return windows


def _adaptive(sizes: Ints, counts: Ints) -> list[Windows]:
    edges = [(np.arange(count + 1) * size, count) for size, count in zip(sizes, counts)]
    return [Windows(edge[:-1] // count, (edge[1:] - 1) // count) for edge, count in edges]


def _check_planes(op: str, x: Array, rank: int, size: Ints) -> None:
    name, shape = f"{op}{rank}d()", list(x.shape)
    if x.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(f"{name}: Expected {rank + 1}D or {rank + 2}D tensor, but got {shape}")
    if 0 in shape[-rank:]:
        raise RuntimeError(f"{name}: Expected input to have non-zero size for non-batch dimensions: {shape}")
    if len(size) != rank or min(size) < 0:
        raise RuntimeError(f"{name}: output_size must be {rank} sizes, but got {list(size)}")


# Averages


def _divided(x: Array, counts: Sequence[np.ndarray] | int) -> Array:
    """By one number, or by the product of a count for each spatial axis."""
    if isinstance(counts, int):
        divisor = jnp.asarray(counts)
    else:
        factors = (each[:1] if (each == each[0]).all() else each for each in counts)
        divisor = functools.reduce(jnp.multiply, map(along, factors, range(-len(counts), 0)))
    return lax.div(x, jnp.broadcast_to(divisor.astype(x.dtype), x.shape))


def _averaging(
    sizes: Ints,
    counts: Ints,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> tuple[list[Windows], list[np.ndarray] | int]:
    """The windows, and what their sums are divided by."""
    windows = counted = _sliding(sizes, counts, kernel, stride, padding)
    if count_include_pad:  # But not the part that `ceil_mode` lets hang over the padding.
        padded = [size + 2 * margin for size, margin in zip(sizes, _each(padding, len(sizes)))]
        counted = _sliding(padded, counts, kernel, stride, [0])
    return windows, divisor_override or [np.maximum(each.counts, 1) for each in counted]


@_ranked("avg_pool{}d")
def avg_pool(rank: int, x: Array, *options: Any, out: Type) -> Array:
    windows, divisor = _averaging(x.shape[-rank:], out.shape[-rank:], *options)
    return _divided(window_sums(x, windows), divisor)


@_ranked("avg_pool{}d_backward", shape_only=("self",))
def avg_pool_backward(rank: int, grad: Array, x: Type, *options: Any) -> Array:
    windows, divisor = _averaging(x.shape[-rank:], grad.shape[-rank:], *options)
    return window_sums_backward(_divided(grad, divisor), windows, x.shape)


@_ranked("_adaptive_avg_pool{}d", meta=False)
def adaptive_avg_pool(rank: int, x: Array, size: Ints) -> Array:
    _check_planes("adaptive_avg_pool", x, rank, size)
    expect_float(f"adaptive_avg_pool{rank}d", x)
    if 0 in size:
        return jnp.zeros((*x.shape[:-rank], *size), x.dtype)
    windows = _adaptive(x.shape[-rank:], size)
    return _divided(window_sums(x, windows), [each.counts for each in windows])


@_ranked("_adaptive_avg_pool{}d_backward", shape_only=("self",), meta=False)
def adaptive_avg_pool_backward(rank: int, grad: Array, x: Type) -> Array:
    if grad.shape[:-rank] != x.shape[:-rank] or 0 in grad.shape[-rank:]:
        raise RuntimeError(
            f"adaptive_avg_pool{rank}d_backward: grad_output of size {list(grad.shape)} is empty or does not "
            f"fit an input of size {list(x.shape)}"
        )
    windows = _adaptive(x.shape[-rank:], grad.shape[-rank:])
    return window_sums_backward(_divided(grad, [each.counts for each in windows]), windows, x.shape)


# Maxima


def _positions(size: Ints) -> Array:
    """Each element's index in its plane, channels last."""
    count = math.prod(size)
    return jnp.arange(count, dtype=jnp.int32 if count < 2**31 else jnp.int64).reshape(*size, 1)


def _later_if_greater(best: tuple[Array, Array], tap: tuple[Array, Array]) -> tuple[Array, Array]:
    """torch points at the first maximum, or at the last NaN."""
    wins = (tap[0] > best[0]) | jnp.isnan(tap[0])
    return jnp.maximum(best[0], tap[0]), jnp.where(wins, tap[1], best[1])


def _max_along(x: Array, indices: Array, reader: Reader) -> tuple[Array, Array]:
    """The values have a fold of their own, so that XLA can drop the indices where nothing uses them."""
    read, taps = reader
    _, indices = fold(lambda t: (read(x, t), read(indices, t)), _later_if_greater, taps)
    return fold(functools.partial(read, x), jnp.maximum, taps), indices


def _maxima(x: Array, readers: Sequence[Reader]) -> tuple[Array, Array]:
    rank = len(readers)
    x = channels_last(x, rank)
    indices = jnp.broadcast_to(_positions(x.shape[-rank - 1 : -1]), x.shape)
    for reader in reversed(readers):
        x, indices = _max_along(x, indices, reader)
    return channels_first(x, rank), channels_first(indices, rank)


def _window_maxima(x: Array, windows: Sequence[Windows]) -> tuple[Array, Array]:
    def reader(each: Windows, axis: int) -> Reader:
        def read(x: Array, t: int) -> Array:
            # A short window repeats its last element, which changes no maximum.
            minimum = np.minimum if isinstance(t, int) else jnp.minimum
            return take(x, minimum(t * each.step + each.first, each.last), axis)

        return read, each.taps

    values, indices = _maxima(x, list(map(reader, windows, spatial_axes(len(windows)))))
    for axis, each in enumerate(windows, -len(windows)):
        if not each.counts.all():  # A dilated window can step over the whole input.
            lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
            values = jnp.where(along(each.counts > 0, axis), values, lowest)
    return values, indices


@_ranked("max_pool{}d_with_indices")
def max_pool(rank: int, x: Array, *options: Any, out: tuple[Type, Type]) -> tuple[Array, Array]:
    return _window_maxima(x, _sliding(x.shape[-rank:], out[0].shape[-rank:], *options[:4]))


@_ranked("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, x: Array, size: Ints) -> tuple[Array, Array]:
    return _window_maxima(x, _adaptive(x.shape[-rank:], size))


@_ranked("fractional_max_pool{}d")
def fractional_max_pool(rank: int, x: Array, kernel: Ints, size: Ints, samples: Array) -> tuple[Array, Array]:
    planes = x if x.ndim == rank + 2 else x[None]
    if samples.ndim != 3 or len(samples) < len(planes) or samples.shape[1:] != (planes.shape[1], rank):
        raise RuntimeError(
            f"fractional_max_pool{rank}d: expected _random_samples of size {[*planes.shape[:2], rank]}, but "
            f"got {list(samples.shape)}"
        )
    samples = samples[: len(planes), :, ::-1] if rank == 2 else samples[: len(planes)]  # Width comes first.

    def reader(dim: int, axis: int) -> Reader:
        room, count = planes.shape[2 + dim] - kernel[dim], size[dim]
        pitch = samples.dtype.type(room) / samples.dtype.type(max(count - 1, 1))
        offset = jnp.expand_dims(samples[..., dim], range(1, rank + 1))
        outputs = along(np.arange(count, dtype=samples.dtype), axis)
        first = ((outputs + offset) * pitch).astype(jnp.int32) - (offset * pitch).astype(jnp.int32)
        first = jnp.where(outputs == count - 1, room, first)
        return lambda x, t: jnp.take_along_axis(x, first + t, axis, mode="clip"), kernel[dim]

    return _maxima(planes, list(map(reader, range(rank), spatial_axes(rank))))


def _scattered(op: str, x: Array, indices: Array, size: Ints, *, accumulate: bool) -> Array:
    """Planes of this size, with the elements of `x` at their indices and zeros elsewhere."""
    rank, area = len(size), math.prod(size)
    if x.shape != indices.shape or not jnp.issubdtype(indices.dtype, jnp.signedinteger):
        raise RuntimeError(
            f"{op}: expected integer indices of size {list(x.shape)}, but got {indices.dtype} of size "
            f"{list(indices.shape)}"
        )
    *batch, channels = x.shape[:-rank]
    planes = jnp.zeros(math.prod(batch) * area * channels, x.dtype)
    if planes.size:  # XLA scatters along one axis several times faster than along two.
        starts = along(jnp.arange(math.prod(batch)) * area, -rank - 2)
        indices = channels_last(indices, rank)
        flat = (starts + indices) * channels + jnp.arange(channels)
        targets = planes.at[jnp.where((indices >= 0) & (indices < area), flat, planes.size).ravel()]
        planes = (targets.add if accumulate else targets.set)(channels_last(x, rank).ravel())
    return channels_first(planes.reshape(*batch, *size, channels), rank)


@_ranked(
    "max_pool{}d_with_indices_backward",
    "adaptive_max_pool{}d_backward",
    "fractional_max_pool{}d_backward",
    shape_only=("self",),
    meta=False,
)
def max_pool_backward(rank: int, grad: Array, x: Type, *options: Any) -> Array:
    """The indices come last, and say all that the other options would.

    As in torch they are trusted. One outside its plane, which an empty window gives, passes on no gradient.
    """
    if grad.shape[:-rank] != x.shape[:-rank] or grad.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"max_pool_backward: grad_output of size {list(grad.shape)} does not fit an input of size "
            f"{list(x.shape)}"
        )
    return _scattered("max_pool_backward", grad, options[-1], x.shape[-rank:], accumulate=True)


@_ranked("max_unpool{}d", meta=False)
def max_unpool(rank: int, x: Array, indices: Array, size: Ints, stride: Ints = (1,), *padding: Ints) -> Array:
    _check_planes("max_unpool", x, rank, size)
    if 0 in x.shape[1:] or min(stride) < 1:
        raise RuntimeError(
            f"max_unpool{rank}d: only the batch may be empty and strides must be positive, but got size "
            f"{list(x.shape)} and stride {list(stride)}"
        )
    message = f"Found an invalid max index: {{}} (output volumes are of size {'x'.join(map(str, size))})"
    require((indices >= 0) & (indices < math.prod(size)), RuntimeError, message, indices)
    return _scattered(f"max_unpool{rank}d", x, indices, size, accumulate=False)
