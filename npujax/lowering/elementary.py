"""Pointwise functions of one operand."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from npujax.lowering.registry import pointwise
from npujax.precision import Precision

for _name, _fn in {
    "cos": lax.cos,
    "exp": lax.exp,
    "log": lax.log,
    "neg": lax.neg,
    "reciprocal": jnp.reciprocal,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sin": lax.sin,
    "sqrt": lax.sqrt,
    "tanh": lax.tanh,
    "trunc": jnp.trunc,
}.items():
    pointwise(_name)(lambda x, *, _fn=_fn: _fn(x))

pointwise("abs", precision=Precision.WIDEN)(jnp.abs)
