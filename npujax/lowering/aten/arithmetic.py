"""Pointwise arithmetic on two or three operands."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from npujax.graph import Type
from npujax.lowering.checks import require
from npujax.lowering.domains import on_floats, on_inexact, on_integers, on_reals
from npujax.lowering.primitives import cast
from npujax.lowering.registry import Dtypes, Target, pointwise
from npujax.precision import Precision, is_float

Number = Array | float
"""A Scalar: an array if the caller gave it, and the schema's default if not."""

SIMPLE_EXPONENTS = (0, 1, 2, 3, -1, -2, 0.5, -0.5)
"""The powers that are products or roots, and are computed as such."""


def scaled(x: Array, factor: Number) -> Array:
    return x if isinstance(factor, int) and factor == 1 else x * factor


def quotient(x: Array, y: Number) -> Array:
    """x / y, correctly rounded.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which makes 41 / 41 less than 1. A
    divisor that depends on x is neither.
    """
    return x / jnp.where(jnp.isnan(x), x, y)


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _divisor(y: Array) -> Array:
    if _is_integer(y):
        require(y != 0, RuntimeError, "ZeroDivisionError")
    return y


@pointwise("add.Tensor")
def add(x: Array, y: Array, *, alpha: Number) -> Array:
    return x + scaled(y, alpha)


@pointwise("_add_relu.Scalar", meta=False)
@on_reals
def add_relu(x: Array, y: Array, alpha: Number) -> Array:
    return jnp.maximum(add(x, y, alpha=alpha), 0)


@pointwise("_add_relu.Tensor", meta=False)
def add_relu_tensor(x: Array, y: Array, *, alpha: Number) -> Array:
    return add_relu(x, y, alpha)


@pointwise("sub.Tensor")
def sub(x: Array, y: Array, *, alpha: Number) -> Array:
    return x - scaled(y, alpha)


@pointwise("mul.Tensor", precision=Precision.SCALE)
def mul(x: Array, y: Array) -> Array:
    return x * y


@on_reals
def _rounded_quotient(x: Array, y: Array, rounding_mode: str) -> Array:
    x, y = jnp.broadcast_arrays(x, _divisor(y))
    if _is_integer(x):
        return x // y if rounding_mode == "floor" else lax.div(x, y)
    if rounding_mode == "trunc":
        return jnp.trunc(quotient(x, y))
    # As in Python, this is not floor(x / y): the quotient may have been rounded up to an integer.
    return jnp.where(y == 0, x / y, jnp.copysign(x // y, x / y))


@pointwise("div.Tensor", "div.Tensor_mode", precision=Precision.SCALE)
def div(x: Array, y: Array, *, rounding_mode: str | None = None) -> Array:
    return quotient(x, y) if rounding_mode is None else _rounded_quotient(x, y, rounding_mode)


@pointwise("remainder")
@on_reals
def remainder(x: Array, y: Array) -> Array:
    return jnp.remainder(x, _divisor(y))


@pointwise("fmod")
@on_reals
def fmod(x: Array, y: Array) -> Array:
    return jnp.fmod(x, _divisor(y))


@pointwise("gcd")
@on_integers
def gcd(x: Array, y: Array) -> Array:
    """Euclid's algorithm. JAX's never ends for the lowest integer, whose magnitude does not fit its type."""

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return jnp.where(a == 0, a, lax.rem(b, a)), jnp.where(a == 0, b, a)

    x, y = jnp.broadcast_arrays(jnp.abs(x), jnp.abs(y))
    return lax.while_loop(lambda pair: pair[0].any(), step, (x, y))[1]


@pointwise("lcm")
@on_integers
def lcm(x: Array, y: Array) -> Array:
    common = gcd(x, y)
    return jnp.abs(x // jnp.where(common == 0, 1, common) * y)


@pointwise("addcmul")
def addcmul(x: Array, a: Array, b: Array, *, value: Number) -> Array:
    return x + scaled(a, value) * b


@pointwise("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, *, value: Number) -> Array:
    return x + quotient(scaled(a, value), b)


@pointwise("lerp")
@on_inexact
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """Measured from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    early = jnp.abs(weight) < 0.5
    return jnp.where(early, start, end) + jnp.where(early, weight, weight - 1) * (end - start)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring, over all of the exponent's bits. JAX's reads six, and so wraps differently."""

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    power = lax.fori_loop(0, 8 * base.dtype.itemsize, step, (jnp.ones_like(base), base, exponent))[0]
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, power)


@pointwise("pow.Tensor_Tensor", "pow.Scalar")
def power(base: Array, exponent: Array) -> Array:
    return (_integer_power if _is_integer(base) else lax.pow)(*jnp.broadcast_arrays(base, exponent))


def _picks_algorithm(exponent: Any) -> bool:
    """torch has to see a negative integer too, which it refuses for an integer base."""
    return exponent in SIMPLE_EXPONENTS or (isinstance(exponent, int) and exponent < 0)


@pointwise("pow.Tensor_Scalar", static_if={"exponent": _picks_algorithm})
def constant_power(x: Array, exponent: Any) -> Array:
    if isinstance(exponent, Array) or exponent not in SIMPLE_EXPONENTS:
        return power(x, jnp.asarray(exponent, x.dtype))
    if exponent in (0, 1):
        return x if exponent else jnp.ones_like(x)
    if exponent in (0.5, -0.5):
        return lax.sqrt(x) if exponent == 0.5 else lax.rsqrt(x)
    return lax.integer_pow(x, int(exponent.real))


@pointwise("ldexp", precision=Precision.WIDEN)
def ldexp(x: Array, exponent: Array, *, out: Type, dtypes: Dtypes, ideal: bool) -> Array:
    x = cast(x, out.dtype)
    if _is_integer(exponent) and x.dtype.kind == "f":
        if ideal:  # The product may fit where the power does not. A card first makes the power, in x's dtype.
            return jnp.ldexp(x, exponent)
        powers = jnp.ldexp(jnp.ones(exponent.shape, x.dtype), exponent)
        return x * cast(cast(powers, dtypes["self"] if is_float(dtypes["self"]) else x.dtype), x.dtype)
    return x * power(jnp.asarray(2, x.dtype), cast(exponent, x.dtype))


@pointwise("nextafter", precision=Precision.EXACT)
def nextafter(x: Array, towards: Array, *, out: Type) -> Array:
    return lax.nextafter(*jnp.broadcast_arrays(cast(x, out.dtype), cast(towards, out.dtype)))


@pointwise("copysign")
@on_floats
def copysign(x: Array, y: Array) -> Array:
    return jnp.copysign(x, y)


@pointwise("hypot")
@on_floats
def hypot(x: Array, y: Array) -> Array:
    return jnp.hypot(x, y)


@pointwise("atan2")
@on_floats
def atan2(y: Array, x: Array) -> Array:
    return jnp.arctan2(y, x)


@pointwise("logaddexp")
@on_inexact
def logaddexp(x: Array, y: Array) -> Array:
    if not jnp.iscomplexobj(x):
        return jnp.logaddexp(x, y)
    # JAX would wrap the phase into (-pi, pi]. torch stays on the branch of the larger operand.
    large, small = jnp.where(x.real < y.real, y, x), jnp.where(x.real < y.real, x, y)
    return jnp.where(jnp.isinf(large.real), large, large + lax.log1p(lax.exp(small - large)))


@pointwise("logaddexp2")
@on_floats
def logaddexp2(x: Array, y: Array) -> Array:
    return jnp.logaddexp2(x, y)


def _check_parts(op: Any, first: Tensor, second: Tensor) -> None:
    offered = {first.dtype, second.dtype} <= {torch.float16, torch.float32, torch.float64}
    if not offered or second.dtype != first.dtype:
        raise (RuntimeError if offered else NotImplementedError)(
            f"{op.name()}: Expected both inputs to be Half, Float or Double tensors of one type, but got "
            f"{first.dtype} and {second.dtype}"
        )


@pointwise("complex", check=_check_parts, precision=Precision.WIDEN, target=Target.EXACT_DTYPE)
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@pointwise("polar", check=_check_parts, precision=Precision.WIDEN, target=Target.EXACT_DTYPE)
def polar(radius: Array, angle: Array) -> Array:
    return lax.complex(radius * lax.cos(angle), radius * lax.sin(angle))
