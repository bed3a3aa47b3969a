"""Letting the last write to a place win, as it does in torch on the CPU.

XLA leaves the order of a scatter's writes open, and a GPU makes them all at once. So the winner of each place is
found first, by a maximum, which comes out the same in any order. The other writes are then aimed out of bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from npujax.runtime import jaxprs


def _may_collide(equation: Any) -> bool:
    if equation.primitive.name != "scatter" or equation.params["unique_indices"]:
        return False
    target, indices, _ = (x.aval for x in equation.invars)
    return math.prod(indices.shape[:-1]) > 1 and target.size > 0 and indices.size > 0


def _last_only(equation: Any, operands: list[Array]) -> list[Array]:
    (target, indices, new), numbers = operands, equation.params["dimension_numbers"]
    writes, indices = indices.shape[:-1], indices.astype(jnp.int64)
    lengths = [target.shape[axis] for axis in numbers.scatter_dims_to_operand_dims]
    if equation.params["mode"] == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, jnp.array(lengths) - 1)
    batch = numbers.scatter_indices_batching_dims
    place = (
        *(lax.broadcasted_iota(jnp.int64, writes, axis) for axis in batch),
        *jnp.unstack(indices, axis=-1),
    )
    turn = jnp.arange(math.prod(writes), dtype=jnp.uint32).reshape(writes)
    winners = jnp.zeros([*(writes[axis] for axis in batch), *lengths], turn.dtype)
    winners = winners.at[place].max(turn, mode="drop", wrap_negative_indices=False)
    wins = winners.at[place].get(mode="clip", wrap_negative_indices=False) == turn
    indices = jnp.where(wins[..., None], indices, max(lengths) + turn[..., None])
    return [lax.scatter(target, indices, new, numbers, unique_indices=True, mode="drop")]


def order_scatters(closed: core.ClosedJaxpr) -> Callable[..., Any] | None:
    """The function with one write left for each place, if it has a scatter that could make more."""
    return jaxprs.replacing(_may_collide, _last_only, closed)
