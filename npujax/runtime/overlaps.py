"""Finding the updates whose new values are read from the array that they update.

XLA's CPU back end does such an update in place, in one loop with the read. If the array is reshaped on the way to both,
it misses that they overlap, and reads elements that it has already overwritten.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from jax.extend import core

from npujax.runtime import jaxprs

_UPDATES = ("dynamic_update_slice", "scatter")
_NEVER_FUSED = ("dot_general", "conv_general_dilated")
_SAME_BUFFER = frozenset(
    ("reshape", "transpose", "squeeze", "broadcast_in_dim", "bitcast_convert_type", "convert_element_type")
)


class _Array(NamedTuple):
    buffer: int
    """One bit."""
    reads: int
    """The bits of the buffers that a loop which computes it may read, its own among them."""


def overlapping(closed: core.ClosedJaxpr) -> dict[int, int]:
    """For the id of each such equation, which of its operands has the new values."""
    found: dict[int, int] = {}
    serials = itertools.count()

    def new(reads: int = 0) -> _Array:
        return _Array(buffer := 1 << next(serials), reads | buffer)

    def step(equation: Any, operands: list[_Array]) -> list[_Array]:
        name, reads = equation.primitive.name, 0
        if name in _SAME_BUFFER:
            return operands[:1]
        if name in _UPDATES and operands[position := 1 + (name == "scatter")].reads & operands[0].buffer:
            found[id(equation)] = position
        for operand in () if name in _NEVER_FUSED else operands:
            reads |= operand.reads
        return [new(reads) for _ in equation.outvars]

    if any(equation.primitive.name in _UPDATES for equation in jaxprs.equations(closed)):
        jaxprs.interpret(closed, [new() for _ in closed.in_avals], step, lambda _: _Array(0, 0))
    return found
