"""Activation functions, softmax, and their gradients."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from npujax.lowering.registry import lowering, pointwise


@pointwise("relu")
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise("threshold_backward")
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@pointwise("tanh_backward")
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj((1 - y) * y)


@lowering("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(jnp.atleast_1d(x), dim)


@lowering("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(jnp.atleast_1d(x), dim)
