"""Fused optimizer steps and loss scaling, one parameter at a time.

Hyperparameters are run-time values, and a step that `found_inf` cancels is a select, so nothing is read or
compiled anew. They arrive with all 64 bits: `1 - beta2` would lose half its digits in fp32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from npujax.lowering.registry import F, lowering

States = tuple[Array | None, ...]


def _updates(name: str, *mutates: str, numbers: tuple[str, ...] = ()) -> Callable[[F], F]:
    return lowering(f"npujax::{name}", meta=False, mutates=mutates, runtime=numbers, keep=numbers)


def _like(x: Array, *numbers: Array) -> list[Array]:
    return [number.reshape(()).astype(x.dtype) for number in numbers]


def _unless(found_inf: Array | None, old: Sequence[Array | None], new: States) -> States:
    if found_inf is None:
        return new
    skip = found_inf.reshape(()) == 1
    return tuple(None if a is None or b is None else jnp.where(skip, a, b) for a, b in zip(old, new))


def _decayed(grad: Array, param: Array, decay: Array) -> Array:
    return jnp.where(decay == 0, grad, grad + decay.astype(param.dtype) * param)


@_updates("unscale", "grad")
def unscale(grad: Array, scale: Array, found_inf: Array | None) -> States:
    return _unless(found_inf, [grad], (grad / _like(grad, scale)[0],))


@_updates("adam", "param", "mean", "square", "peak", numbers=("lr", "beta1", "beta2", "weight_decay", "eps"))
def adam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    peak: Array | None,
    step: Array,
    *,
    lr: Array,
    beta1: Array,
    beta2: Array,
    weight_decay: Array,
    eps: Array,
    maximize: bool,
    decoupled: bool,
    found_inf: Array | None,
) -> States:
    old = (param, mean, square, peak)
    grad = -grad if maximize else grad
    if decoupled:
        param *= _like(param, 1 - lr * weight_decay)[0]
    else:
        grad = _decayed(grad, param, weight_decay)
    size, correction, eps = _like(param, lr / (1 - beta1**step), jnp.sqrt(1 - beta2**step), eps)
    rate1, rate2, beta2 = _like(param, 1 - beta1, 1 - beta2, beta2)
    mean += rate1 * (grad - mean)
    square = beta2 * square + rate2 * grad * grad
    peak = None if peak is None else jnp.maximum(peak, square)
    param -= size * mean / (jnp.sqrt(square if peak is None else peak) / correction + eps)
    return _unless(found_inf, old, (param, mean, square, peak))


@_updates("sgd", "param", "velocity", numbers=("lr", "weight_decay", "momentum", "dampening"))
def sgd(
    param: Array,
    grad: Array,
    velocity: Array | None,
    *,
    weight_decay: Array,
    momentum: Array,
    lr: Array,
    dampening: Array,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    found_inf: Array | None,
) -> States:
    old = (param, velocity)
    lr, momentum, gain = _like(param, lr, momentum, 1 - dampening)
    grad = _decayed(-grad if maximize else grad, param, weight_decay)
    if velocity is not None:
        velocity = grad if is_first_step else momentum * velocity + gain * grad
        grad = grad + momentum * velocity if nesterov else velocity
    return _unless(found_inf, old, (param - lr * grad, velocity))


@_updates("adagrad", "param", "total", numbers=("lr", "lr_decay", "weight_decay", "eps"))
def adagrad(
    param: Array,
    grad: Array,
    total: Array,
    step: Array,
    *,
    lr: Array,
    lr_decay: Array,
    weight_decay: Array,
    eps: Array,
    maximize: bool,
    found_inf: Array | None,
) -> States:
    size, eps = _like(param, lr / (1 + (step - 1) * lr_decay), eps)
    grad = _decayed(-grad if maximize else grad, param, weight_decay)
    grown = total + grad * grad
    return _unless(found_inf, (param, total), (param - size * grad / (jnp.sqrt(grown) + eps), grown))


@_updates("check_and_unscale", "grad", "found_inf")
def check_and_unscale(grad: Array, found_inf: Array, inverse: Array) -> States:
    return grad * _like(grad, inverse)[0], jnp.where(jnp.isfinite(grad).all(), found_inf, 1)


@_updates("update_scale", "scale", "streak", numbers=("growth", "backoff", "interval"))
def update_scale(
    scale: Array, streak: Array, found_inf: Array, growth: Array, backoff: Array, interval: Array
) -> States:
    """`streak` counts the steps since the scale last changed. The scale never grows to infinity."""
    overflowed, due = found_inf.reshape(()) != 0, streak.reshape(()) + 1 == interval
    grown, shrunk = ((scale * factor).astype(scale.dtype) for factor in (growth, backoff))
    scale = jnp.where(overflowed, shrunk, jnp.where(due & jnp.isfinite(grown), grown, scale))
    return scale, jnp.where(overflowed | due, 0, streak + 1)
