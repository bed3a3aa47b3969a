"""Turning a function of tensors into a single op, by running it once on tensors that have no values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from npujax.device import generator
from npujax.graph import Op, Ref, Trace, Type, Value, link, scalar
from npujax.runtime.stream import stream

_WORD = scalar(0).type


class _Capture(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.random_words: list[Value] = []


def random_words(source: torch.Generator | None) -> list[Value]:
    """The seed and offset operands of one random op. Under capture they are left for each call to fill."""
    if not isinstance(stream.trace, _Capture):
        return [scalar(word) for word in generator.draw(source)]
    stream.trace.random_words += [Value(_WORD), Value(_WORD)]
    return stream.trace.random_words[-2:]


class Captured(NamedTuple):
    """An op whose operands are the function's, then the words of `draws` random ops, then `constants`."""

    op: Op
    draws: int
    constants: Sequence[Value]


def capture(name: str, types: Sequence[Type], fn: Callable[[list[Value]], Sequence[Value]]) -> Captured:
    """Raises `ValueNeeded` if the function reads a value."""
    trace = _Capture()
    placeholders = [Value(type_) for type_ in types]
    with stream.capture(trace):
        outputs = fn(placeholders)
    body, inputs = link(trace, outputs, placeholders + trace.random_words)
    constants = inputs[len(placeholders) + len(trace.random_words) :]
    for constant in constants:
        constant.hold()
    traits: dict[str, Any] = {
        "may_fail": any(node.op.may_fail for node in trace.effects),
        "may_overflow": any(node.op.may_overflow for node in trace.effects),
    }
    shown = tuple(map(Ref, range(len(inputs))))
    op = Op(name, body.inputs, tuple(value.type for value in outputs), shown, body=body, **traits)
    return Captured(op.interned(), len(trace.random_words) // 2, constants)
