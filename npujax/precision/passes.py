"""The precision pass: every widening and rounding becomes a node, so fusion cannot move or drop one."""

from __future__ import annotations

from collections.abc import Sequence

from npujax.graph import Builder, Graph, Op, Type, rewrite
from npujax.precision.policy import HF32, Policy, Step


def _after(type_: Type, steps: Sequence[Step]) -> Type:
    dtypes = [type_.dtype, *(step for step in steps if not isinstance(step, HF32))]
    return Type(type_.shape, dtypes[-1])


def bare(op: Op) -> Op:
    """The op as its lowering sees it, between the casts of its policy."""
    if not isinstance(op.policy, Policy):
        return op
    return op.replace(
        operands=tuple(map(_after, op.operands, op.policy.operands)),
        results=tuple(Type(type_.shape, dtype) for type_, dtype in zip(op.results, op.policy.results)),
        policy=None,
    )


def _take(builder: Builder, x: int, steps: Sequence[Step]) -> int:
    for step in steps:
        type_ = builder.types[x]
        if isinstance(step, HF32):
            x = builder.unary("round_hf32", x, type_, step.bits)
        elif step != type_.dtype:
            x = builder.unary("convert", x, type_.to(step))
    return x


def apply_policies(graph: Graph) -> Graph:
    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if not isinstance(op.policy, Policy):
            return builder.emit(op, args)
        args = [_take(builder, x, steps) for x, steps in zip(args, op.policy.operands)]
        results = builder.emit(bare(op), args)
        return [_take(builder, x, [type_.dtype]) for x, type_ in zip(results, op.results)]

    return rewrite(graph, rule)
