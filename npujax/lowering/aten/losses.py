"""Losses and their gradients. Class targets may be int32, as on Ascend."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.aten.reductions import divide
from npujax.lowering.checks import require
from npujax.lowering.domains import expect_float
from npujax.lowering.registry import lowering
from npujax.precision import Precision


class Reduction(enum.IntEnum):
    NONE = 0
    MEAN = 1
    SUM = 2


def _reduced(losses: Array, reduction: int) -> Array:
    expect_float("this loss", losses)
    if reduction == Reduction.NONE:
        return losses
    return divide(losses.sum(), losses.size) if reduction == Reduction.MEAN else losses.sum()


def _chained(grad: Array, slopes: Array, reduction: int) -> Array:
    """The gradient of `_reduced`, for losses with these slopes."""
    return slopes * (grad / slopes.size if reduction == Reduction.MEAN else grad)


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


def _classes(target: Array) -> Array:
    if target.dtype not in (jnp.int64, jnp.int32, jnp.uint8):
        raise RuntimeError(f"expected class targets of dtype int64, int32 or uint8, but got {target.dtype}")
    return target.astype(jnp.int64)


def _check_weight(weight: Array | None, classes: int) -> None:
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes, "
            f"but got weight tensor of shape {list(weight.shape)}"
        )


def _nll_targets(
    shape: tuple[int, ...], target: Array, weight: Array | None, ignore_index: int
) -> tuple[int, Array, Array]:
    """The class axis of an input of this shape, the targets with that axis added, and which of them count."""
    if len(shape) not in (1, 2, 4):
        raise RuntimeError(f"nll_loss: the input should be 1-D, 2-D or 4-D, but has size {list(shape)}")
    axis = min(len(shape) - 1, 1)
    target = _classes(target.reshape(()) if not axis and target.shape == (1,) else target)
    if target.shape != shape[:axis] + shape[axis + 1 :]:
        raise RuntimeError(
            f"nll_loss: size mismatch (got input: {list(shape)}, target: {list(target.shape)})"
        )
    _check_weight(weight, shape[axis])
    target = jnp.expand_dims(target, axis)
    counted = target != ignore_index
    valid = (target >= 0) & (target < shape[axis])
    require(valid | ~counted, IndexError, "Target {} is out of bounds.", target)
    return axis, jnp.where(valid, target, 0), counted


@lowering("nll_loss_forward", "nll_loss2d_forward", meta=False)
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    axis, target, counted = _nll_targets(x.shape, target, weight, ignore_index)
    share = jnp.where(counted, 1 if weight is None else weight[target], 0).astype(x.dtype)
    losses = jnp.where(counted, -jnp.take_along_axis(x, target, axis) * share, 0).squeeze(axis)
    if reduction == Reduction.NONE and axis:
        return _reduced(losses, reduction), jnp.zeros((), x.dtype)
    total = _reduced(losses, Reduction.SUM)
    return total / share.sum() if reduction == Reduction.MEAN else total, share.sum()


@lowering("nll_loss_backward", "nll_loss2d_backward", shape_only=("self",), meta=False)
def nll_loss_backward(
    grad: Array,
    x: Type,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    axis, target, counted = _nll_targets(x.shape, target, weight, ignore_index)
    grad = grad.reshape(target.shape if reduction == Reduction.NONE else ())
    slope = -grad / total_weight.reshape(()) if reduction == Reduction.MEAN else -grad
    slope = _weighted(slope, None if weight is None else weight[target]).astype(grad.dtype)
    is_target = lax.broadcasted_iota(jnp.int32, x.shape, axis) == target.astype(jnp.int32)
    return jnp.where(counted & is_target, slope, 0)


@lowering("mse_loss", precision=Precision.PROMOTE)
def mse_loss(x: Array, target: Array, reduction: int) -> Array:
    return _reduced(jnp.square(x - target), reduction)


@lowering("mse_loss_backward", meta=False)
def mse_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    return _chained(grad, 2 * (x - target), reduction)


@lowering("smooth_l1_loss", precision=Precision.PROMOTE)
def smooth_l1_loss(x: Array, target: Array, reduction: int, beta: float) -> Array:
    error = jnp.abs(x - target)
    return _reduced(jnp.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta), reduction)


@lowering("smooth_l1_loss_backward", meta=False)
def smooth_l1_loss_backward(grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    error = x - target
    return _chained(grad, jnp.where(jnp.abs(error) < beta, error / beta, jnp.sign(error)), reduction)


@lowering("huber_loss")
def huber_loss(x: Array, target: Array, reduction: int, delta: float) -> Array:
    if delta <= 0:
        raise RuntimeError("huber_loss does not support non-positive values for delta.")
    error = jnp.abs(x - target)
    return _reduced(jnp.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


@lowering("huber_loss_backward", meta=False)
def huber_loss_backward(grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    return _chained(grad, jnp.clip(x - target, -delta, delta), reduction)


@lowering("soft_margin_loss")
def soft_margin_loss(x: Array, target: Array, reduction: int) -> Array:
    return _reduced(jnp.log1p(jnp.exp(-x * target)), reduction)


@lowering("soft_margin_loss_backward", meta=False)
def soft_margin_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    return _chained(grad, -target * jax.nn.sigmoid(-x * target), reduction)


def _probabilities(target: Array, x: Array) -> Array:
    """torch pairs them with the input whatever axes of size 1 either has."""
    if target.dtype != x.dtype:
        raise RuntimeError(f"binary_cross_entropy: Found dtype {target.dtype} but expected {x.dtype}")
    if target.squeeze().shape != x.squeeze().shape:
        raise RuntimeError(f"binary_cross_entropy: sizes {list(x.shape)} and {list(target.shape)} differ")
    return target.reshape(x.shape)


@lowering("binary_cross_entropy", meta=False)
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    target = _probabilities(target, x)
    for name, p in (("input", x), ("target", target)):
        require((p >= 0) & (p <= 1), RuntimeError, f"all elements of {name} should be between 0 and 1")
    losses = (target - 1) * jnp.maximum(jnp.log1p(-x), -100) - target * jnp.maximum(jnp.log(x), -100)
    return _reduced(_weighted(losses, weight).astype(x.dtype), reduction)


@lowering("binary_cross_entropy_backward", meta=False)
def binary_cross_entropy_backward(
    grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    slopes = (x - _probabilities(target, x)) / jnp.maximum((1 - x) * x, 1e-12)
    return _chained(grad, _weighted(slopes, weight).astype(x.dtype), reduction)


@lowering("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int
) -> Array:
    if target.dtype.kind != "f":
        raise RuntimeError(f"binary_cross_entropy_with_logits: expected a float target, got {target.dtype}")
    boost = None if pos_weight is None else (pos_weight - 1) * target + 1
    return _reduced(_weighted((1 - target) * x - _weighted(jax.nn.log_sigmoid(x), boost), weight), reduction)


Loss = Callable[[Array], Array]
"""A loss as a function of the scores alone, with its targets already checked."""


def _gradient(loss: Loss, x: Array, grad: Array) -> Array:
    value, pull_back = jax.vjp(loss, x)
    return pull_back(grad.reshape(value.shape).astype(value.dtype))[0]


def _score_shape(x: Array) -> tuple[int, int]:
    """The numbers of samples and of classes."""
    if x.ndim > 2 or x.shape[-1:] == (0,):
        raise RuntimeError(
            f"Expected non-empty vector or matrix with optional 0-dim batch size, but got: {list(x.shape)}"
        )
    samples, classes = (1, 1, *x.shape)[-2:]
    return samples, classes


def _hinge(x: Array, counted: Array) -> Array:
    return jnp.where(counted & (x > 0), x, 0)


def _multi_margin(
    x: Array, target: Array, p: float, margin: Array | float, weight: Array | None, reduction: int
) -> Loss:
    samples, classes = _score_shape(x)
    if p not in (1, 2):
        raise RuntimeError("multi_margin_loss: only p == 1 and p == 2 supported")
    if target.ndim > 1 or target.size != samples:
        raise RuntimeError(
            f"multi_margin_loss: expected {samples} targets, but got size {list(target.shape)}"
        )
    _check_weight(weight, classes)
    right = _classes(target).reshape(samples, 1)
    require((right >= 0) & (right < classes), RuntimeError, "target {} is out of range", right)

    def loss(x: Array) -> Array:
        x = x.reshape(samples, classes)
        wrong = jnp.arange(classes, dtype=jnp.int64) != right
        terms = _hinge(margin - jnp.take_along_axis(x, right, 1) + x, wrong) ** int(p)
        terms = _weighted(terms, None if weight is None else weight[right])
        return _reduced(terms.mean(1).reshape(target.shape), reduction)

    return loss


@lowering("multi_margin_loss", static=("p",), meta=False)
def multi_margin_loss(
    x: Array, target: Array, p: float, margin: Array | float, weight: Array | None, reduction: int
) -> Array:
    return _multi_margin(x, target, p, margin, weight, reduction)(x)


@lowering("multi_margin_loss_backward", static=("p",), meta=False)
def multi_margin_loss_backward(
    grad: Array, x: Array, target: Array, p: float, margin: Array, weight: Array | None, reduction: int
) -> Array:
    return _gradient(_multi_margin(x, target, p, margin, weight, reduction), x, grad)


def _multilabel_margin(x: Array, target: Array, reduction: int) -> tuple[Loss, Array]:
    """Also gives which classes are among each sample's labels, which end at the first -1."""
    samples, classes = shape = _score_shape(x)
    if jnp.atleast_1d(target).shape != jnp.atleast_1d(x).shape:
        raise RuntimeError(
            f"inconsistent target size: {list(target.shape)} for input of size: {list(x.shape)}"
        )
    labels = _classes(target).reshape(shape)
    require((labels >= -1) & (labels < classes), RuntimeError, "target {} is out of range", labels)
    listed = lax.cummin(labels, 1) >= 0
    rows = jnp.arange(samples, dtype=jnp.int64)[:, None]
    is_label = jnp.zeros(shape, bool).at[rows, jnp.where(listed, labels, classes)].set(True, mode="drop")

    def loss(x: Array) -> Array:
        scores = x.reshape(shape)

        # One label of each sample at a time, and recomputed for the gradient: all pairs would not fit.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def against_others(column: tuple[Array, Array]) -> Array:
            score, counts = column
            return _hinge(1 - score[:, None] + scores, counts[:, None] & ~is_label).mean(1)

        terms = lax.map(against_others, (scores[rows, labels].T, listed.T))
        return _reduced(terms.sum(0).reshape(x.shape[:-1]), reduction)

    return loss, is_label.reshape(target.shape)


@lowering("multilabel_margin_loss_forward", meta=False)
def multilabel_margin_loss(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    loss, is_label = _multilabel_margin(x, target, reduction)
    return loss(x), is_label.astype(x.dtype)


@lowering("multilabel_margin_loss_backward", shape_only=("is_target",), meta=False)
def multilabel_margin_loss_backward(
    grad: Array, x: Array, target: Array, reduction: int, is_target: Type
) -> Array:
    return _gradient(_multilabel_margin(x, target, reduction)[0], x, grad)
