"""Correctly rounded fp32 division on a GPU.

XLA divides there by an instruction that may be two units off in the last place. That is enough to move a quotient
across an integer, or across the point at which it rounds to another half.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from npujax.runtime import jaxprs


def _is_rough(equation: Any) -> bool:
    return equation.primitive.name == "div" and equation.outvars[0].aval.dtype == jnp.float32


def _exact(equation: Any, operands: list[Array]) -> list[Array]:
    # No quotient lies within this product's error of a tie. LLVM would narrow a plain fp64 division again.
    x, y = (jnp.asarray(operand, jnp.float32).astype(jnp.float64) for operand in operands)
    return [(x * (1 / y)).astype(jnp.float32)]


def round_quotients(closed: core.ClosedJaxpr) -> Callable[..., Any] | None:
    return jaxprs.replacing(_is_rough, _exact, closed)
