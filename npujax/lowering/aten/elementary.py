"""Pointwise functions of one operand."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.aten.arithmetic import quotient
from npujax.lowering.domains import on_floats, on_reals
from npujax.lowering.primitives import tangent
from npujax.lowering.registry import pointwise
from npujax.precision import Precision, is_float


def _logarithm(x: Array, base: int) -> Array:
    """Exact at the powers of the base, since programs take its floor or ceiling."""
    natural, scale = lax.log(x), 1 / math.log(base)
    if jnp.iscomplexobj(x):
        return lax.complex(natural.real * scale, natural.imag * scale)
    y = natural * scale
    whole = jnp.rint(y)
    return jnp.where(base**whole == x, whole, y)


def _sign(x: Array) -> Array:
    """Zero for NaN, unlike XLA's."""
    if jnp.iscomplexobj(x):
        return lax.sign(x)
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "acos": lax.acos,
    "acosh": lax.acosh,
    "asin": lax.asin,
    "asinh": lax.asinh,
    "atan": lax.atan,
    "atanh": lax.atanh,
    "ceil": on_reals(jnp.ceil),
    "cos": lax.cos,
    "cosh": lax.cosh,
    "exp": lax.exp,
    "exp2": lambda x: 2.0**x,  # lax.exp2 goes through exp, and is not exact at the integers.
    "expm1": lax.expm1,
    "floor": on_reals(jnp.floor),
    "frac": on_floats(lambda x: x - jnp.trunc(x)),
    "log": lax.log,
    "log10": lambda x: _logarithm(x, 10),
    "log1p": lax.log1p,
    "log2": lambda x: _logarithm(x, 2),
    "neg": lax.neg,
    "reciprocal": lambda x: 1 / x,
    "round.default": on_reals(jnp.round),
    "rsqrt": lax.rsqrt,
    "sgn": _sign,
    "sigmoid": lax.logistic,
    "sign": _sign,
    "sin": lax.sin,
    "sinc": lambda x: jnp.where(x == 0, 1, lax.sin(math.pi * x) / (math.pi * x)),
    "sinh": lax.sinh,
    "sqrt": lax.sqrt,
    "tan": tangent,
    "tanh": lax.tanh,
    "trunc": on_reals(jnp.trunc),
}
for _name, _fn in _FUNCTIONS.items():
    pointwise(_name)(lambda x, *, _fn=_fn: _fn(x))


@pointwise("_conj_physical", forms=("conj_physical.out", "conj_physical_"))
def conj_physical(x: Array) -> Array:
    return jnp.conj(x)


@pointwise("abs", precision=Precision.WIDEN)
def absolute(x: Array) -> Array:
    return jnp.abs(x)


@pointwise("angle", precision=Precision.WIDEN)
def angle(x: Array, *, out: Type) -> Array:
    if jnp.iscomplexobj(x):
        return lax.atan2(x.imag, x.real)
    negative = jnp.signbit(x) if torch.__version__ >= "2.16" else x < 0  # They differ on -0.0.
    return jnp.where(jnp.isnan(x), x, negative.astype(out.dtype) * math.pi)


@on_floats
def _to_decimals(x: Array, decimals: int) -> Array:
    scale = 10.0 ** min(abs(decimals), 308)
    return jnp.rint(quotient(x, scale)) * scale if decimals < 0 else quotient(jnp.rint(x * scale), scale)


@pointwise("round.decimals")
def round_decimals(x: Array, *, decimals: int, ideal: bool) -> Array:
    """Ascend takes int32 and int64 too."""
    whole = x.dtype in (jnp.int32, jnp.int64) and decimals >= 0 and not ideal
    return x if whole else _to_decimals(x, decimals)


@pointwise("frexp", precision=Precision.WIDEN)
@on_floats
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


@pointwise("nan_to_num", precision=Precision.EXACT)
def nan_to_num(x: Array, nan: float | None, posinf: float | None, neginf: float | None) -> Array:
    if jnp.iscomplexobj(x):
        return lax.complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not is_float(x.dtype):
        return x
    largest = float(jnp.finfo(x.dtype).max)
    # Each test reads `x` itself, so that one replacement is not replaced by the next.
    y = jnp.where(jnp.isnan(x), 0.0 if nan is None else nan, x)
    y = jnp.where(jnp.isposinf(x), largest if posinf is None else posinf, y)
    return jnp.where(jnp.isneginf(x), -largest if neginf is None else neginf, y)
