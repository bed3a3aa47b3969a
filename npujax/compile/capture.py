"""Turning a function of tensors into a single op, by running it once on tensors that have no values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from npujax.backend import generator
from npujax.graph import Graph, Op, Ref, Value, link, pack_scalars, packed_arguments, scalar
from npujax.runtime.context import Capture
from npujax.runtime.recorder import recorder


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
    """An op whose operands are the caller's, then a seed and offset for `draws` random ops, then `constants`."""

    op: Op
    draws: int
    constants: Sequence[Value]

    def record(self, operands: list[Value]) -> list[Value]:
        seeds = [value for _ in range(self.draws) for value in seed_and_offset(None)]
        return recorder.record(self.op, [*operands, *seeds, *self.constants])


def seed_and_offset(source: torch.Generator | None) -> list[Value]:
    """The two operands of one random op. Under capture they are left for each replay to fill."""
    if (capture := recorder.context.capture) is None:
        return [scalar(number) for number in generator.draw(source, recorder.index)]
    capture.seeds += [Value(scalar(0).type), Value(scalar(0).type)]
    return capture.seeds[-2:]


def finish(name: str, capture: Capture, placeholders: list[Value], outputs: Sequence[Value]) -> Captured:
    """Constant numbers go into a few arrays, so that a replay costs nothing per op of the body."""
    first = len(placeholders) + len(capture.seeds)
    body, inputs = link(capture, outputs, placeholders + capture.seeds)
    given = packed_arguments(body.inputs, first)([x.data if x.type.host else x for x in inputs])
    constants = [x if isinstance(x, Value) else recorder.upload(x) for x in given[first:]]
    for constant in constants:
        constant.hold()
    return Captured(_defined_by(name, pack_scalars(body, first)), len(capture.seeds) // 2, constants)
