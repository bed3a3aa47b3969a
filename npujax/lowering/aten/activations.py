"""Activation functions and their gradients."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.arithmetic import Number, scaled
from npujax.lowering.domains import on_floats, on_inexact, on_reals
from npujax.lowering.registry import lowering, pointwise
from npujax.precision import Precision

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@pointwise("relu")
@on_reals
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise("threshold")
@on_reals
def threshold_(x: Array, threshold: Array, value: Array) -> Array:
    return jnp.where(x <= threshold, value, x)


@pointwise("threshold_backward")
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@pointwise("leaky_relu", "_prelu_kernel")
@on_floats
def leaky_relu(x: Array, slope: Number) -> Array:
    return jnp.where(x > 0, x, x * slope)


# Where torch checks a Scalar's value, here its sign, the Scalar is static so that each value is checked.
@pointwise("leaky_relu_backward", static=("negative_slope",))
def leaky_relu_backward(grad: Array, x: Array, slope: Number, is_result: bool = False) -> Array:
    return jnp.where(x > 0, grad, grad * slope)


@pointwise("_prelu_kernel_backward")
def prelu_backward(grad: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    return leaky_relu_backward(grad, x, slope), jnp.where(x > 0, 0, x * grad)


@pointwise("elu")
@on_floats
def elu(x: Array, alpha: Number, scale: Number, input_scale: Number) -> Array:
    return jnp.where(x > 0, scaled(x, scale), lax.expm1(scaled(x, input_scale)) * (alpha * scale))


@pointwise("elu_backward", static=("alpha",))
def elu_backward(
    grad: Array, alpha: float, scale: Array, input_scale: Array, is_result: bool, x: Array
) -> Array:
    height = x + alpha * scale if is_result else alpha * scale * lax.exp(x * input_scale)
    return grad * jnp.where(x <= 0, input_scale * height, scale)


_ERF_SATURATES = 3.7439211627767994
"""From here on XLA's fp32 erf is 1 in some tiers and a little less in others, which `1 + erf` would show."""


def _gelu_gate(x: Array, approximate: str) -> Array:
    """The normal distribution function, stretched to run from -1 to 1."""
    if approximate == "none":
        z = x * math.sqrt(0.5)
        if z.dtype != jnp.float32:
            return lax.erf(z)
        return jnp.where(jnp.abs(z) >= _ERF_SATURATES, jnp.sign(z), lax.erf(z))
    if approximate == "tanh":
        return lax.tanh(_SQRT_2_OVER_PI * (x + _GELU_CUBIC * x**3))
    raise RuntimeError(f"gelu: approximate argument must be either none or tanh, not {approximate!r}")


@pointwise("gelu")
@on_floats
def gelu(x: Array, *, approximate: str) -> Array:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@pointwise("gelu_backward")
@on_floats
def gelu_backward(grad: Array, x: Array, *, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    bell = lax.exp(-0.5 * x * x) if approximate == "none" else (1 - gate**2) * (1 + 3 * _GELU_CUBIC * x * x)
    return grad * 0.5 * (1 + gate + _SQRT_2_OVER_PI * x * bell)


@pointwise("silu")
@on_inexact
def silu(x: Array) -> Array:
    return x / (1 + lax.exp(-x))


@pointwise("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * jnp.conj(gate * (1 + x * (1 - gate)))


def _mish_gate(x: Array) -> Array:
    return lax.tanh(lax.log1p(lax.exp(x)))


@pointwise("mish")
@on_floats
def mish(x: Array) -> Array:
    return x * _mish_gate(x)


@pointwise("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    gate = _mish_gate(x)
    return grad * (gate + x * lax.logistic(x) * (1 - gate * gate))


@pointwise("softplus")
@on_floats
def softplus(x: Array, beta: Number, threshold: Number) -> Array:
    return jnp.where(x * beta > threshold, x, lax.log1p(lax.exp(x * beta)) / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))


@pointwise("log_sigmoid_forward")
@on_floats
def log_sigmoid(x: Array) -> tuple[Array, Array]:
    decay = lax.exp(-jnp.abs(x))
    return jnp.minimum(x, 0) - lax.log1p(decay), decay


@lowering("log_sigmoid_backward", precision=Precision.PROMOTE, shape_only=("buffer",))
def log_sigmoid_backward(grad: Array, x: Array, buffer: object) -> Array:
    return grad * lax.logistic(-x)


@pointwise("tanh_backward")
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y) * jnp.conj(y)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Array, x: Array, low: Array, high: Array) -> Array:
    return jnp.where((x <= low) | (x >= high), 0, grad)


@pointwise("hardsigmoid")
@on_reals
def hardsigmoid(x: Array) -> Array:
    """Ascend takes integers too, and truncates the result."""
    return (jnp.clip(x, -3, 3) + 3) / 6


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Array, x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 3, grad / 6, 0)


@pointwise("hardswish")
@on_floats
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@pointwise("hardswish_backward")
def hardswish_backward(grad: Array, x: Array) -> Array:
    return jnp.where(x <= -3, 0, jnp.where(x < 3, grad * (x / 3 + 0.5), grad))


# EXACT, because torch compares with the width as rounded to the tensor's dtype.
@pointwise("hardshrink_backward", "softshrink_backward", precision=Precision.EXACT)
def shrink_backward(grad: Array, x: Array, width: Number) -> Array:
    return jnp.where(jnp.abs(x) <= width, 0, grad)


@pointwise("hardshrink", precision=Precision.EXACT)
@on_floats
def hardshrink(x: Array, width: Number) -> Array:
    return shrink_backward(x, x, width)


@pointwise("softshrink", static=("lambd",))
@on_floats
def softshrink(x: Array, width: float) -> Array:
    return x - jnp.clip(x, -width, width)


@lowering("glu")
@on_floats
def glu(x: Array, dim: int) -> Array:
    value, gate = jnp.split(x, 2, dim)
    return value * lax.logistic(gate)


@lowering("glu_backward")
def glu_backward(grad: Array, x: Array, dim: int) -> Array:
    value, gate = jnp.split(x, 2, dim)
    gate = lax.logistic(gate)
    return jnp.concatenate([grad * gate, sigmoid_backward(grad * value, gate)], dim)


@lowering("glu_jvp", meta=False)
def glu_jvp(y: Array, x: Array, dx: Array, dim: int) -> Array:
    return jax.jvp(lambda x: glu(x, dim), (x,), (dx,))[1]


@lowering("glu_backward_jvp", meta=False)
def glu_backward_jvp(grad_x: Array, grad: Array, x: Array, dgrad: Array, dx: Array, dim: int) -> Array:
    return jax.jvp(lambda grad, x: glu_backward(grad, x, dim), (grad, x), (dgrad, dx))[1]
