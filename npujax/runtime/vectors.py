"""Computing a vector once before it multiplies a large matrix.

XLA's CPU back end fuses such a product with all the pointwise ops that lead up to the vector, and then repeats them
for every row of the matrix. A decoding step would add up its residual stream once for each word of the vocabulary.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from npujax.runtime import jaxprs
from npujax.runtime.overlaps import overlapping
from npujax.runtime.tiers import SMALL


def _vector(equation: Any) -> int | None:
    """Which factor is the vector, if this is the product of one with a large matrix."""
    if equation.primitive.name != "dot_general":
        return None
    (summed, _), _ = equation.params["dimension_numbers"]
    length = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    sizes = [x.aval.size for x in equation.invars]
    return sizes.index(length) if min(sizes) == length and max(sizes) > max(SMALL, length) else None


def _stored(x: Array) -> Array:
    """XLA removes its barriers before it fuses, but it fuses nothing across a call that it may not inline."""
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(x), inlineable="false")


def store_vectors(closed: core.ClosedJaxpr) -> Callable[..., Any] | None:
    """The function with those vectors stored, if it has any. No later rewrite may open up the calls.

    That is why this also stores the new values of the updates that overlap their source.
    """
    updates = overlapping(closed)

    def to_store(equation: Any) -> int | None:
        return updates.get(id(equation), _vector(equation))

    def with_it_stored(equation: Any, operands: list[Array]) -> list[Array]:
        position = to_store(equation)
        return jaxprs.evaluate(equation, [_stored(x) if i == position else x for i, x in enumerate(operands)])

    return jaxprs.replacing(lambda equation: to_store(equation) is not None, with_it_stored, closed)
