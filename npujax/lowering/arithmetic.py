"""Pointwise arithmetic, comparison and selection."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.checks import require
from npujax.lowering.registry import pointwise
from npujax.precision import Precision

Number = Array | float
"""A Scalar: an array if the caller gave it, and the schema's default if not."""


def scaled(x: Array, factor: Number) -> Array:
    return x if isinstance(factor, int) and factor == 1 else x * factor


@pointwise("add.Tensor")
def add(x: Array, y: Array, *, alpha: Number) -> Array:
    return x + scaled(y, alpha)


@pointwise("sub.Tensor")
def sub(x: Array, y: Array, *, alpha: Number) -> Array:
    return x - scaled(y, alpha)


@pointwise("mul.Tensor", precision=Precision.SCALE)
def mul(x: Array, y: Array) -> Array:
    return x * y


@pointwise("div.Tensor", "div.Tensor_mode", precision=Precision.SCALE)
def div(x: Array, y: Array, *, rounding_mode: str | None = None) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        require(y != 0, RuntimeError, "ZeroDivisionError")
        return x // y if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(x, y))
    if rounding_mode == "floor":
        return jnp.where(y == 0, x / y, x // y)
    return x / y if rounding_mode is None else jnp.trunc(x / y)


@pointwise("addcmul")
def addcmul(x: Array, a: Array, b: Array, *, value: Number) -> Array:
    return x + scaled(a, value) * b


@pointwise("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, *, value: Number) -> Array:
    return x + scaled(a, value) / b


@pointwise("lerp")
def lerp(start: Array, end: Array, weight: Array) -> Array:
    return jnp.where(
        jnp.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


@pointwise("pow.Tensor_Scalar", static=("exponent",))
def pow_scalar(x: Array, exponent: Any) -> Array:
    if exponent in (0.5, -0.5):
        return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return x ** (int(exponent) if exponent in (0, 1, 2, 3, -1, -2) else exponent)


@pointwise("clamp")
def clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    return jnp.clip(x, low, high)


@pointwise("where.self", keep=("condition",))
def where(condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    pointwise(_name, precision=Precision.COMPARE)(
        lambda x, y, *, _compare=f"__{_name}__": getattr(x, _compare)(y)
    )
