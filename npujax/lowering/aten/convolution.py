"""Convolutions in any number of dimensions, and their gradients.

Three maps do all the work: `_correlate`, its adjoint in the input, and its adjoint in the weight. A
transposed convolution is the same three with the first two swapped. They take activations as `(N, *size, C)`
and kernels as `(*window, C / groups, O)`. XLA cancels the transposes between one layer and the next.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from npujax.lowering.registry import lowering
from npujax.precision import Precision

Ints = Sequence[int]
Margins = Sequence[tuple[int, int]]

MAX_UNROLLED_TAPS = 49
"""Up to this window size, a depthwise convolution is faster as one fused sum of shifted copies."""


class Sweep(NamedTuple):
    """How a kernel moves over its input. A negative margin crops."""

    stride: Ints
    margins: Margins
    dilation: Ints
    groups: int


def _spans(window: Ints, dilation: Ints) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(window, dilation)]


def _padded(x: Array, margins: Margins, spacing: Ints | None = None) -> Array:
    gaps = [step - 1 for step in spacing or [1] * len(margins)]
    config = [(0, 0, 0), *((low, high, gap) for (low, high), gap in zip(margins, gaps)), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), config) if any(map(any, config)) else x


def _xla_convolution(x: Array, kernel: Array, sweep: Sweep) -> Array:
    stride, margins, dilation, groups = sweep
    if x.ndim == 3:  # The libraries behind XLA are tuned for images.
        as_image = Sweep((1, *stride), ((0, 0), *margins), (1, *dilation), groups)
        return _xla_convolution(x[:, None], kernel[None], as_image)[:, 0]
    x = _padded(x, [(min(low, 0), min(high, 0)) for low, high in margins])
    spatial = "DHW"[-len(stride) :]
    return lax.conv_general_dilated(
        x,
        kernel,
        stride,
        [(max(low, 0), max(high, 0)) for low, high in margins],
        rhs_dilation=dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
    )


def _shifted(x: Array, window: Ints, sweep: Sweep) -> list[Array]:
    """For each position in the window, the input elements that it meets."""
    x = _padded(x, sweep.margins)
    room = [size - span + 1 for size, span in zip(x.shape[1:], _spans(window, sweep.dilation))]
    corners = itertools.product(*(range(0, k * d, d) for k, d in zip(window, sweep.dilation)))
    return [
        lax.slice(
            x, (0, *corner, 0), (len(x), *map(sum, zip(corner, room)), x.shape[-1]), (1, *sweep.stride, 1)
        )
        for corner in corners
    ]


def _is_unrolled(kernel: Array, groups: int) -> bool:
    *window, inputs, outputs = kernel.shape
    return inputs == 1 and outputs == groups > 1 and math.prod(window) <= MAX_UNROLLED_TAPS


def _correlate(x: Array, kernel: Array, sweep: Sweep) -> Array:
    *window, inputs, outputs = kernel.shape
    if _is_unrolled(kernel, sweep.groups):
        first, *rest = map(jnp.multiply, _shifted(x, window, sweep), kernel.reshape(-1, outputs))
        return sum(rest, first)
    if math.prod(window) == sweep.groups == 1:
        (x,) = _shifted(x, window, sweep)
        rows = jnp.moveaxis(kernel, -1, 0).reshape(outputs, inputs)  # As torch stores it: nothing moves.
        return jnp.inner(x.reshape(-1, inputs), rows).reshape(*x.shape[:-1], outputs)
    return _xla_convolution(x, kernel, sweep)


def _spread(y: Array, kernel: Array, sweep: Sweep, size: Ints) -> Array:
    """The adjoint of `_correlate` in its input, which has this spatial size."""
    *window, inputs, _ = kernel.shape
    rank, groups = len(window), sweep.groups
    ones = (1,) * rank
    # Each group's inputs and outputs change places.
    kernel = jnp.swapaxes(kernel.reshape(*window, inputs, groups, -1), -1, -3)
    if max(sweep.stride) > 1 and not inputs == kernel.shape[-3] == 1 < groups:
        full = _spread_by_phase(y, kernel, sweep)
        return _padded(
            full, [(-low, n + low - m) for (low, _), n, m in zip(sweep.margins, size, full.shape[1:])]
        )
    kernel = jnp.flip(kernel, range(rank)).reshape(*window, -1, groups * inputs)
    margins = [
        (span - 1 - low, n + low - (m - 1) * step - 1)
        for span, (low, _), n, m, step in zip(
            _spans(window, sweep.dilation), sweep.margins, size, y.shape[1:], sweep.stride
        )
    ]
    if max(sweep.stride) > 1:
        y, margins = _padded(y, margins, sweep.stride), [(0, 0)] * rank
    return _correlate(y, kernel, Sweep(ones, margins, sweep.dilation, groups))


def _spread_by_phase(y: Array, kernel: Array, sweep: Sweep) -> Array:
    """A strided `_spread`, before cropping, that does not multiply by the zeros between strides.

    The outputs at one offset within the stride, a phase, meet only the taps at that offset. So the phases are
    the output channels of one dense convolution with a smaller window, and are interleaved afterwards.
    """
    *window, outputs, groups, inputs = kernel.shape
    rank, zero = len(window), jnp.zeros((), kernel.dtype)
    spans = _spans(window, sweep.dilation)
    phases = list(map(min, sweep.stride, spans))
    taps = [-(-span // count) for span, count in zip(spans, phases)]
    filling = [(0, t * p - span, d - 1) for t, p, span, d in zip(taps, phases, spans, sweep.dilation)]
    kernel = lax.pad(kernel, zero, [*filling, *[(0, 0, 0)] * 3])
    kernel = kernel.reshape(*itertools.chain(*zip(taps, phases)), outputs, groups, inputs)
    kernel = jnp.moveaxis(kernel, range(1, 2 * rank, 2), range(-rank - 1, -1))
    kernel = jnp.flip(kernel, range(rank)).reshape(*taps, outputs, -1)

    x = _correlate(y, kernel, Sweep((1,) * rank, [(t - 1, t - 1) for t in taps], (1,) * rank, groups))
    batch, *size, _ = x.shape
    x = x.reshape(batch, *size, groups, *phases, inputs)
    x = jnp.moveaxis(x, range(-rank - 1, -1), range(2, 2 * rank + 1, 2))
    unreached = [pair for step, count in zip(sweep.stride, phases) for pair in ((0, 0), (0, step - count))]
    x = jnp.pad(x, [(0, 0), *unreached, (0, 0), (0, 0)])
    return x.reshape(batch, *(n * step for n, step in zip(size, sweep.stride)), groups * inputs)


def _kernel_gradient(x: Array, y: Array, sweep: Sweep, window: Ints) -> Array:
    """The adjoint of `_correlate` in its kernel: a convolution of `x` by `y` that sums over the batch.

    Groups stay feature groups. JAX's own rule makes them batch groups, for which XLA's CPU back end has only
    a scalar loop.
    """
    batch, *size, channels = x.shape
    if math.prod(window) == sweep.groups == 1:
        (x,) = _shifted(x, window, sweep)
        x = lax.slice(x, (0,) * x.ndim, (*y.shape[:-1], channels))
        return (x.reshape(-1, channels).T @ y.reshape(-1, y.shape[-1])).reshape(*window, channels, -1)
    x = jnp.moveaxis(x.reshape(batch, *size, sweep.groups, -1), (0, -1), (-1, 0))
    reach = zip(_spans(y.shape[1:-1], sweep.stride), _spans(window, sweep.dilation))
    margins = [(low, a + b - 1 - low - n) for (low, _), (a, b), n in zip(sweep.margins, reach, size)]
    swapped = Sweep(sweep.dilation, margins, sweep.stride, sweep.groups)
    gradient = _xla_convolution(x.reshape(len(x), *size, -1), jnp.moveaxis(y, 0, -2), swapped)
    return jnp.moveaxis(gradient, 0, -2)


def _per_axis(name: str, values: Ints, rank: int, least: int) -> Ints:
    if len(values) not in (1, rank):
        raise RuntimeError(f"convolution: expected {name} to have 1 or {rank} values, but got {list(values)}")
    if min(values) < least:
        raise RuntimeError(f"convolution: {name} must be at least {least}, but got {list(values)}")
    return tuple(values) * (rank // len(values))


def _sweep(x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> Sweep:
    rank = weight.ndim - 2
    if not 1 <= rank <= 3 or x.ndim != weight.ndim:
        raise RuntimeError(
            "convolution: expected an input and a weight with the same number of dimensions, 3 to 5, but got "
            f"sizes {list(x.shape)} and {list(weight.shape)}"
        )
    if groups < 1 or len(weight) < groups or len(weight) % groups:
        raise RuntimeError(
            f"convolution: a weight of size {list(weight.shape)} does not split into groups={groups}"
        )
    return Sweep(
        _per_axis("stride", stride, rank, 1),
        [(p, p) for p in _per_axis("padding", padding, rank, 0)],
        _per_axis("dilation", dilation, rank, 1),
        groups,
    )


def _output_shape(
    x: Array, weight: Array, sweep: Sweep, transposed: bool, output_padding: Ints
) -> tuple[int, ...]:
    batch, channels, *size = x.shape
    inputs, outputs = weight.shape[1] * sweep.groups, len(weight)
    spans = _spans(weight.shape[2:], sweep.dilation)
    axes = [(n, span, step, sum(pair)) for n, span, step, pair in zip(size, spans, *sweep[:2])]
    if transposed:
        inputs, outputs = outputs, inputs
        extra = _per_axis("output_padding", output_padding, len(size), 0)
        if any(e >= max(step, d) for e, step, d in zip(extra, sweep.stride, sweep.dilation)):
            raise RuntimeError(
                f"convolution: output padding must be smaller than either stride or dilation, but got {extra}"
            )
        result = [(n - 1) * step + span - margin + e for (n, span, step, margin), e in zip(axes, extra)]
    else:
        result = [(n + margin - span) // step + 1 for n, span, step, margin in axes]
    if channels != inputs:
        raise RuntimeError(
            f"Given groups={sweep.groups}, weight of size {list(weight.shape)}, expected input"
            f"{list(x.shape)} to have {inputs} channels, but got {channels} channels instead"
        )
    if min(result) < 1 or 0 in weight.shape[2:] or (batch and channels and 0 in size):
        raise RuntimeError(
            f"convolution: an input of size {size} and a kernel that spans {spans} give an output of size "
            f"{result}. Kernel size can't be greater than actual input size, and none of them may be empty"
        )
    return batch, outputs if channels else 0, *result


def _channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def _as_kernel(weight: Array) -> Array:
    return jnp.moveaxis(weight, (0, 1), (-1, -2))


def check_dtypes(x: Tensor, **others: Tensor | None) -> None:
    """A lowering cannot tell, since it gets half tensors widened."""
    if x.dtype is torch.bool:
        raise NotImplementedError("convolution is not implemented for torch.bool")
    for name, other in others.items():
        if other is not None and other.dtype is not x.dtype:
            raise RuntimeError(f"Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same")


@lowering(
    "convolution",
    check=lambda op, x, weight, bias, *_: check_dtypes(x, weight=weight, bias=bias),
    precision=Precision.CONV,
    meta=False,
)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    sweep = _sweep(x, weight, stride, padding, dilation, groups)
    shape = _output_shape(x, weight, sweep, transposed, output_padding)
    if bias is not None and bias.shape != (
        channels := weight.shape[1] * groups if transposed else len(weight),
    ):
        raise RuntimeError(
            f"Given weight of size {list(weight.shape)}, expected bias to be 1-dimensional with {channels} "
            f"elements, but got bias of size {list(bias.shape)} instead"
        )
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    x, kernel = _channels_last(x), _as_kernel(weight)
    y = _spread(x, kernel, sweep, shape[2:]) if transposed else _correlate(x, kernel, sweep)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


@lowering("npujax::convolution_backward", precision=Precision.CONV, meta=False)
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    """The gradients of the input and the weight. The bias's is a plain sum, which is not the cube unit's."""
    sweep = _sweep(x, weight, stride, padding, dilation, groups)
    if grad.shape != (shape := _output_shape(x, weight, sweep, transposed, output_padding)):
        raise RuntimeError(
            f"convolution_backward: expected grad_output of size {list(shape)}, but got {list(grad.shape)}"
        )
    if not grad.size:
        return tuple(
            jnp.zeros_like(like) if wanted else None for like, wanted in zip((x, weight), output_mask)
        )
    grad, x, kernel = _channels_last(grad), _channels_last(x), _as_kernel(weight)
    grad_x = grad_weight = None
    if output_mask[0]:
        grad_x = (
            _correlate(grad, kernel, sweep) if transposed else _spread(grad, kernel, sweep, x.shape[1:-1])
        )
        # With an output padding beyond the stride, the kernel fits in more places than the input has.
        grad_x = jnp.moveaxis(lax.slice(grad_x, (0,) * x.ndim, x.shape), -1, 1)
    if output_mask[1]:
        swept, result = (grad, x) if transposed else (x, grad)
        grad_weight = jnp.moveaxis(_kernel_gradient(swept, result, sweep, weight.shape[2:]), (-1, -2), (0, 1))
    return grad_x, grad_weight
