"""The precision pass: every widening and rounding becomes a node, so fusion cannot move or drop one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.graph import Builder, Graph, Op, Type, rewrite
from npujax.precision.policy import HF32, SATURATE, Policy, Step, is_float


def _after(type_: Type, steps: Sequence[Step]) -> Type:
    dtypes = [type_.dtype, *(step for step in steps if isinstance(step, np.dtype))]
    return Type(type_.shape, dtypes[-1])


def bare(op: Op) -> Op:
    """The op as its lowering sees it, between the casts of its policy."""
    if not isinstance(op.policy, Policy):
        return op
    return op.replace(
        operands=tuple(map(_after, op.operands, op.policy.operands)),
        results=tuple(Type(type_.shape, dtype) for type_, dtype in zip(op.results, op.policy.results)),
        policy=None,
        may_overflow=False,
    )


def _take(builder: Builder, x: int, steps: Sequence[Step]) -> int:
    for step in steps:
        type_ = builder.types[x]
        if isinstance(step, HF32):
            x = builder.unary("round_hf32", x, type_, step.bits)
        elif step is SATURATE:
            x = builder.unary("saturate", x, type_, may_overflow=True) if is_float(type_.dtype) else x
        elif step != type_.dtype:
            x = builder.unary("convert", x, type_.to(step))
    return x


def apply_policies(graph: Graph) -> Graph:
    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if not isinstance(op.policy, Policy):
            return builder.emit(op, args)
        args = [_take(builder, x, steps) for x, steps in zip(args, op.policy.operands)]
        results = builder.emit(bare(op), args)
        return [
            _take(builder, x, [type_.dtype, *[SATURATE] * op.policy.saturate])
            for x, type_ in zip(results, op.results)
        ]

    return rewrite(graph, rule)
