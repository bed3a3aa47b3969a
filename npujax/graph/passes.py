"""Passes that need to know nothing about any op, and the loop that every pass is written with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npujax.graph.ir import Builder, Graph, Op, Ref, Type

Rule = Callable[[Builder, Op, list[int]], Sequence[int]]
"""Emits what replaces one node, and returns the values that replace its results."""


def _splice(builder: Builder, graph: Graph, inputs: Sequence[int], rule: Rule) -> list[int]:
    renamed = list(inputs)
    for op, args in graph.nodes:
        renamed += rule(builder, op, [renamed[arg] for arg in args])
    return [renamed[output] for output in graph.outputs]


def rewrite(graph: Graph, rule: Rule, inputs: Sequence[Type] | None = None) -> Graph:
    builder = Builder(graph.inputs if inputs is None else inputs)
    return builder.finish(_splice(builder, graph, range(len(graph.inputs)), rule))


def inline(graph: Graph) -> Graph:
    """Replace each captured op by its body."""

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        return builder.emit(op, args) if op.body is None else _splice(builder, op.body, args, rule)

    return rewrite(graph, rule)


def prune(graph: Graph) -> Graph:
    """Drop the nodes that feed neither an output nor a flag."""
    needed = set(graph.outputs)
    keep = []
    for op, args, results in reversed(list(graph.numbered())):
        keep.append(op.has_effects or not needed.isdisjoint(results))
        if keep[-1]:
            needed.update(args)
    return rewrite(graph, lambda b, op, args: b.emit(op, args) if keep.pop() else [-1] * len(op.results))


def _scalars_apart(inputs: Sequence[Type], first: int) -> tuple[list[int], dict[np.dtype, list[int]]]:
    arrays: list[int] = []
    groups: dict[np.dtype, list[int]] = defaultdict(list)
    for i, type_ in enumerate(inputs):
        (groups[type_.dtype] if type_.host and i >= first else arrays).append(i)
    return arrays, groups


def pack_scalars(graph: Graph, first: int = 0) -> Graph:
    """Pass all host numbers of a dtype, from input `first` on, as one vector behind the other inputs.

    An optimizer step has thousands, and each argument of a call costs microseconds.
    """
    arrays, groups = _scalars_apart(graph.inputs, first)
    vectors = [Type((len(members),), dtype) for dtype, members in groups.items()]
    builder = Builder([graph.inputs[i] for i in arrays] + vectors)
    renamed = {old: new for new, old in enumerate(arrays)}
    for vector, members in enumerate(groups.values(), len(arrays)):
        types = tuple(graph.inputs[i] for i in members)
        unstack = Op("unstack", (builder.types[vector],), types, (Ref(0),)).interned()
        renamed.update(zip(members, builder.emit(unstack, [vector])))
    return builder.finish(_splice(builder, graph, [renamed[i] for i in sorted(renamed)], Builder.emit))


def spread_scalars(graph: Graph) -> tuple[Graph, list[int]]:
    """Undo `pack_scalars` for inlined bodies. The numbers in the vectors that are listed become further inputs."""
    packed = {args[0]: op for op, args in graph.nodes if op.name == "unstack" and args[0] < len(graph.inputs)}
    inputs, numbers = list(graph.inputs), {}
    for vector, op in packed.items():
        numbers[vector] = range(len(inputs), len(inputs) + len(op.results))
        inputs += op.results

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        return numbers[args[0]] if op.name == "unstack" and args[0] in numbers else builder.emit(op, args)

    return rewrite(graph, rule, inputs), list(packed)


def separate_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input or an earlier output, since each has to own its buffer."""
    builder = Builder(graph.inputs)
    outputs: dict[int, None] = {}
    for x in _splice(builder, graph, range(len(graph.inputs)), Builder.emit):
        shared = x < len(graph.inputs) or x in outputs
        outputs[builder.unary("convert", x, builder.types[x], pointwise=True) if shared else x] = None
    return builder.finish(outputs)


def packed_arguments(inputs: Sequence[Type], first: int = 0) -> Callable[[Sequence[Any]], list[Any]]:
    """The function that turns a graph's arguments into those that it takes after `pack_scalars`."""
    arrays, groups = _scalars_apart(inputs, first)
    return lambda data: (
        [data[i] for i in arrays] + [np.array([data[i] for i in members], d) for d, members in groups.items()]
    )
