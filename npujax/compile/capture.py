"""Turning a function of tensors into a single op, by running it once on tensors that have no values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from npujax.backend import generator
from npujax.graph import Graph, Op, Ref, Trace, Type, Value, link, pack_scalars, scalar
from npujax.runtime.stream import Symbolic, stream

_WORD = scalar(0).type


def _defined_by(name: str, body: Graph) -> Op:
    types = body.types()
    return Op(
        name,
        body.inputs,
        tuple(types[output] for output in body.outputs),
        tuple(map(Ref, range(len(body.inputs)))),
        may_fail=any(op.may_fail for op, _ in body.nodes),
        may_overflow=any(op.may_overflow for op, _ in body.nodes),
        body=body,
    ).interned()


class Captured(NamedTuple):
    """An op whose operands are the caller's, then the words of `draws` random ops, then `constants`."""

    op: Op
    draws: int = 0
    constants: Sequence[Value] = ()

    def record(self, operands: list[Value], source: torch.Generator | None = None) -> list[Value]:
        for _ in range(self.draws):
            operands += _random_words(source)
        operands += self.constants
        stream.last = self.op
        return stream.trace.record(self.op, operands)

    def packed(self) -> Captured:
        """With its constant numbers in a few arrays, so that a call costs nothing per op of the body."""
        assert self.op.body is not None
        first = len(self.op.operands) - len(self.constants)
        body, arguments = pack_scalars(self.op.body, first)
        given = arguments([None] * first + [c.data if c.type.host else c for c in self.constants])
        constants = [x if isinstance(x, Value) else stream.upload(x) for x in given[first:]]
        return Captured(_defined_by(self.op.name, body), self.draws, constants)


class Capture(Symbolic):
    def __init__(self) -> None:
        super().__init__()
        self.random_words: list[Value] = []

    def finish(self, name: str, placeholders: list[Value], outputs: Sequence[Value]) -> Captured:
        body, inputs = link(self, outputs, placeholders + self.random_words)
        constants = inputs[len(placeholders) + len(self.random_words) :]
        for constant in constants:
            constant.hold()
        return Captured(_defined_by(name, body), len(self.random_words) // 2, constants)


def _random_words(source: torch.Generator | None) -> list[Value]:
    """The seed and offset operands of one random op. Under capture they are left for each call to fill."""
    trace: Trace = stream.trace
    if not isinstance(trace, Capture):
        return [scalar(word) for word in generator.draw(source, stream.index)]
    trace.random_words += [Value(_WORD), Value(_WORD)]
    return trace.random_words[-2:]


def capture(name: str, types: Sequence[Type], fn: Callable[[list[Value]], Sequence[Value]]) -> Captured:
    """Raises `ValueNeeded` if the function reads a value."""
    trace = Capture()
    placeholders = [Value(type_) for type_ in types]
    with stream.capture(trace):
        outputs = fn(placeholders)
    return trace.finish(name, placeholders, outputs)
