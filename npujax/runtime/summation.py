"""Sums over several axes, taken one axis at a time.

XLA's CPU back end adds up to 32 elements along every summed axis in one running total. Over four axes that is a
million in a row, and the sum of 32⁴ tenths is 1% off. Axis by axis it is exact to 1e-6, and faster.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from npujax.runtime import jaxprs

_WINDOW = 32
_MAX_IN_A_ROW = 256


def _is_long(equation: Any) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    x = equation.invars[0].aval
    in_a_row = math.prod(min(x.shape[axis], _WINDOW) for axis in equation.params["axes"])
    return in_a_row > _MAX_IN_A_ROW and jnp.issubdtype(x.dtype, jnp.inexact)


def _axis_by_axis(equation: Any, operands: list[Array]) -> list[Array]:
    (x,), axes = operands, equation.params["axes"]
    while len(axes) > 1:
        _, longest = max((x.shape[axis], axis) for axis in axes)
        x = lax.optimization_barrier(lax.reduce_sum(x, (longest,)))  # Or XLA would merge the sums again.
        axes = tuple(axis - (axis > longest) for axis in axes if axis != longest)
    return [lax.reduce_sum(x, axes)]


def split_sums(closed: core.ClosedJaxpr) -> Callable[..., Any] | None:
    """The function with its long sums split, if it has any. Those inside a loop stay as they are."""
    return jaxprs.replacing(_is_long, _axis_by_axis, closed)
