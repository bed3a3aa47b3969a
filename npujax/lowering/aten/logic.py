"""Pointwise comparison, selection, and operations on truth values and bits."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from npujax.lowering.checks import require
from npujax.lowering.domains import on_integers, on_ordered, on_reals
from npujax.lowering.primitives import cast
from npujax.lowering.registry import pointwise
from npujax.precision import Precision


def _register(precision: Precision, table: dict[str, Callable[..., Any]]) -> None:
    for name, fn in table.items():
        # The wrapper hides the `out` keyword of jax.numpy's functions, which the registry would fill.
        pointwise(name, precision=precision)(lambda *operands, _fn=fn: _fn(*operands))


_register(
    Precision.COMPARE,
    {
        "eq": operator.eq,
        "ne": operator.ne,
        "lt": on_ordered(operator.lt),
        "le": on_ordered(operator.le),
        "gt": on_ordered(operator.gt),
        "ge": on_ordered(operator.ge),
    },
)
_register(
    Precision.WIDEN,
    {
        "isnan": jnp.isnan,
        "isinf": jnp.isinf,
        "isposinf": jnp.isposinf,
        "isneginf": jnp.isneginf,
        "signbit": lambda x: jnp.signbit(x) if x.dtype.kind == "f" else x < 0,
    },
)
_register(
    Precision.PROMOTE,
    {
        "logical_not": operator.invert,
        "logical_and": operator.and_,
        "logical_or": operator.or_,
        "logical_xor": operator.xor,
        "bitwise_not": operator.invert,
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_left_shift": on_integers(operator.lshift),
        "bitwise_right_shift": on_integers(operator.rshift),
        "__lshift__": on_integers(operator.lshift),
        "__rshift__": on_integers(operator.rshift),
        "maximum": jnp.maximum,
        "minimum": jnp.minimum,
        "fmax": jnp.fmax,
        "fmin": jnp.fmin,
        "clamp_min.Tensor": jnp.maximum,
        "clamp_max.Tensor": jnp.minimum,
        "clamp.Tensor": jnp.clip,
        "heaviside": lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
    },
)


@pointwise("where.self", keep=("condition",), selects=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


def _bound(number: Any, x: Array, *, is_low: bool) -> Array | None:
    """A Scalar in the dtype of `x`. Were it to wrap round on the way, it would clamp the wrong values."""
    if number is None:
        return None
    number = jnp.asarray(number)
    if x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        least, most = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
        if torch.__version__ >= "2.15":  # Which lets a bound that no value can pass be.
            number = jnp.maximum(number, least) if is_low else jnp.minimum(number, most)
        else:
            least = least or -most
        fits = (number >= least) & (number <= most)
        require(fits, RuntimeError, f"value {{}} cannot be converted to {x.dtype} without overflow", number)
    return cast(number, x.dtype)


@pointwise("clamp.default", "clamp_min.default", keep=("min", "max"))
@on_ordered
def clamp(x: Array, low: Array | None, high: Array | None = None) -> Array:
    return jnp.clip(x, _bound(low, x, is_low=True), _bound(high, x, is_low=False))


@pointwise("clamp_max.default", keep=("max",))
def clamp_max(x: Array, high: Array) -> Array:
    return clamp(x, None, high)


@pointwise("hardtanh", keep=("min_val", "max_val"))
@on_reals
def hardtanh(x: Array, low: Array, high: Array) -> Array:
    if x.dtype.kind == "u":
        require((low >= 0) & (high >= 0), RuntimeError, "an unsigned type cannot have negative limits")
    return clamp(x, low, high)
