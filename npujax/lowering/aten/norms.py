"""Layer, group, RMS and weight normalisation, and their gradients.

A chip saves fp32 statistics for the backward op, as torch.compile expects of an accelerator. The CPU, which the
ideal chip follows, saves them in the parameters' dtype, and none for a batch norm in inference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.axes import Link, Shaped
from npujax.lowering.domains import expect_float
from npujax.lowering.registry import Dtypes, Typed, lowering

Axes = tuple[int, ...]
Results = tuple[Array | Typed | None, ...]


def moments(x: Array, over: Axes) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes: E[x²] - E[x]² cancels when the mean is large."""
    mean = x.sum(over, keepdims=True) / max(math.prod(x.shape[axis] for axis in over), 1)
    return mean, jnp.square(x - mean).mean(over, keepdims=True)


def affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def standardise_backward(grad: Array, y: Array, rstd: Array, over: Axes) -> Array:
    """The gradient of x, for y = (x - mean) * rstd with both statistics taken from x."""
    return rstd * (grad - grad.mean(over, keepdims=True) - y * (grad * y).mean(over, keepdims=True))


def typed_as(dtypes: Dtypes, names: str, *results: Array) -> list[Typed]:
    """The results in the dtype of the first of these parameters that was given."""
    return [Typed(x, next(dtypes[name] for name in names.split() if name in dtypes)) for x in results]


def masked(mask: Sequence[bool], *gradients: Array | Typed) -> Results:
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask))


def _split_axes(name: str, x: Array, shape: Axes, **parameters: Array | None) -> tuple[Axes, Axes]:
    """The batch axes and the normalised ones."""
    if not shape:
        raise RuntimeError(f"{name}: Expected normalized_shape to be at least 1-dimensional, but got []")
    for role, parameter in parameters.items():
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{name}: Expected {role} to be of same shape as normalized_shape, but got {role} of shape "
                f"{list(parameter.shape)} and normalized_shape = {list(shape)}"
            )
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{name}: Given normalized_shape={list(shape)}, expected input with shape "
            f"[*, {', '.join(map(str, shape))}], but got input of size{list(x.shape)}"
        )
    expect_float(name, x)
    axes = tuple(range(x.ndim))
    return axes[: -len(shape)], axes[-len(shape) :]


def _leading_axes(x: Shaped, shape: Axes, out: tuple[Shaped, ...], **_: object) -> list[Link]:
    return [Link([y[axis] for y in (x, *out)]) for axis in range(x.ndim - len(shape))]


@lowering("native_layer_norm", meta=False, wide=(1, 2), axes=_leading_axes)
def layer_norm(
    x: Array,
    shape: Axes,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    *,
    dtypes: Dtypes,
    ideal: bool,
) -> Results:
    _, over = _split_axes("layer_norm", x, shape, weight=weight, bias=bias)
    mean, variance = moments(x, over)
    rstd = lax.rsqrt(variance + eps)
    saved = typed_as(dtypes, "weight bias input", mean, rstd) if ideal else (mean, rstd)
    return affine((x - mean) * rstd, weight, bias).astype(x.dtype), *saved


@lowering("native_layer_norm_backward", meta=False, shape_only=("bias",))
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Axes,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Type | None,
    mask: Sequence[bool],
    *,
    dtypes: Dtypes,
) -> Results:
    batch, over = _split_axes("layer_norm_backward", x, shape, weight=weight)
    mean, rstd = (s.reshape(x.shape[: len(batch)] + (1,) * len(over)) for s in (mean, rstd))
    y = (x - mean) * rstd
    grad_x = standardise_backward(affine(grad, weight), y, rstd, over)
    dtypes = dtypes if bias is None else {**dtypes, "bias": bias.dtype}
    return masked(
        mask, grad_x, *typed_as(dtypes, "weight bias input", (grad * y).sum(batch), grad.sum(batch))
    )


@lowering("_fused_rms_norm.default", meta=False, wide=(1,), keeps_gradient=True)
def rms_norm(x: Array, shape: Axes, weight: Array | None, eps: float | None) -> tuple[Array, Array]:
    _, over = _split_axes("rms_norm", x, shape, weight=weight)
    eps = float(jnp.finfo(x.dtype).eps) if eps is None else eps
    rstd = lax.rsqrt(jnp.square(x).mean(over, keepdims=True) + eps)
    return affine(x * rstd, weight).astype(x.dtype), rstd


@lowering("_fused_rms_norm_backward", meta=False)
def rms_norm_backward(
    grad: Array, x: Array, shape: Axes, rstd: Array, weight: Array | None, mask: Sequence[bool]
) -> Results:
    batch, over = _split_axes("rms_norm_backward", x, shape, weight=weight)
    y, grad_y = x * rstd, affine(grad, weight)
    return masked(mask, rstd * (grad_y - y * (grad_y * y).mean(over, keepdims=True)), (grad * y).sum(batch))


def _by_group(parameter: Array | None, groups: int) -> Array | None:
    return None if parameter is None else parameter.reshape(groups, parameter.size // groups, 1)


def normalise_groups(
    x: Array, weight: Array | None, bias: Array | None, n: int, c: int, area: int, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    expect_float("group_norm", x)
    if groups <= 0 or c % groups or x.size != n * c * area:
        raise RuntimeError(f"group_norm: cannot split {c} channels of {list(x.shape)} into {groups} groups")
    if any(parameter is not None and parameter.shape != (c,) for parameter in (weight, bias)):
        raise RuntimeError(f"group_norm: Expected weight and bias to be vectors of {c} elements")
    grouped = x.reshape(n, groups, c // groups, area)
    mean, variance = moments(grouped, (2, 3))
    rstd = lax.rsqrt(variance + eps)
    y = affine((grouped - mean) * rstd, _by_group(weight, groups), _by_group(bias, groups))
    return y.reshape(x.shape).astype(x.dtype), mean.reshape(n, groups), rstd.reshape(n, groups)


@lowering("native_group_norm", meta=False, channels_last="input")
def group_norm(*args: Any, dtypes: Dtypes) -> Results:
    y, *saved = normalise_groups(*args)
    return y, *typed_as(dtypes, "weight bias input", *saved)


@lowering("native_group_norm_backward", meta=False, channels_last="input")
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    n: int,
    c: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
    *,
    dtypes: Dtypes,
) -> Results:
    grad, grouped = (t.reshape(n, groups, c // groups, area) for t in (grad, x))
    mean, rstd = (s.reshape(n, groups, 1, 1) for s in (mean, rstd))
    y = (grouped - mean) * rstd
    grad_x = standardise_backward(affine(grad, _by_group(weight, groups)), y, rstd, (2, 3))
    others = typed_as(dtypes, "mean", (grad * y).sum((0, 3)).ravel(), grad.sum((0, 3)).ravel())
    return masked(mask, grad_x.reshape(x.shape), *others)


def _sum_except(x: Array, dim: int) -> Array:
    return x.sum([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdims=True)


@lowering("_weight_norm_interface", meta=False, wide=(1,))
def weight_norm(v: Array, g: Array, dim: int) -> tuple[Array, Array]:
    norm = jnp.sqrt(_sum_except(v * v, dim))
    return v * (g.reshape(norm.shape) / norm), norm.reshape(g.shape)


@lowering("_weight_norm_interface_backward", meta=False)
def weight_norm_backward(grad: Array, v: Array, g: Array, norm: Array, dim: int) -> tuple[Array, Array]:
    along = _sum_except(grad * v, dim)
    norm = norm.reshape(along.shape)
    grad_g = along / norm
    return g.reshape(along.shape) / norm * (grad - v * (grad_g / norm)), grad_g.reshape(g.shape)
