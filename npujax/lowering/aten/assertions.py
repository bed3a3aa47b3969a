"""Assertions that do not wait for their operand."""

from __future__ import annotations

from jax import Array

from npujax.lowering.checks import require
from npujax.lowering.registry import lowering
from npujax.precision import Precision


@lowering("npujax::assert_async", precision=Precision.EXACT, meta=False)
def assert_async(condition: Array, message: str) -> tuple[()]:
    if condition.size != 1:
        raise RuntimeError(f"Boolean value of Tensor with {condition.size} values is ambiguous")
    require(condition != 0, RuntimeError, message.replace("{", "{{").replace("}", "}}"))
    return ()
