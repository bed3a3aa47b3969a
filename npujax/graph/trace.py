"""Calls as they are recorded: a DAG in which whatever nobody holds frees itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
from threading import Thread, current_thread
from typing import Any

import numpy as np

from npujax.graph.ir import Graph, Op, Type


class Value:
    """An immutable array: computed (`data`), pending (result `index` of `node`), or lost to an `error`."""

    __slots__ = ("data", "error", "holders", "index", "node", "overwritten", "type", "unchecked")

    def __init__(
        self, type_: Type, data: Any = None, node: Node | None = None, index: int = 0, unchecked: bool = False
    ) -> None:
        self.type = type_
        self.data = data
        self.node = node
        self.index = index
        self.unchecked = unchecked  # It depends on a check that has not run yet.
        self.holders = 0
        self.overwritten = False  # An in-place op replaced it, so its buffer may be fit for the successor.
        self.error: Exception | None = None

    def hold(self) -> None:
        self.holders += 1
        if self.node is not None:
            self.node.trace.live[self] = None

    def release(self) -> None:
        self.holders -= 1
        if not self.holders and self.node is not None:
            self.node.trace.live.pop(self, None)

    def resolve(self, result: Any) -> None:
        self.data, self.error = (None, result) if isinstance(result, Exception) else (result, None)
        self.node, self.unchecked = None, False


class Node:
    __slots__ = ("inputs", "op", "serial", "thread", "trace")

    thread: Thread
    """The one that recorded it. Only a node with effects has this."""

    def __init__(self, op: Op, inputs: Sequence[Value], trace: Trace) -> None:
        self.op = op
        self.inputs = inputs
        self.trace = trace
        self.serial = trace.length


class Trace:
    def __init__(self) -> None:
        self.live: dict[Value, None] = {}  # Pending values that someone holds.
        self.effects: list[Node] = []
        self.ops: list[Op] = []  # All that were recorded, whether or not anyone still needs them.
        self.length = 0

    def record(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        node = Node(op, inputs, self)
        self.ops.append(op)
        self.length += 1
        unchecked = op.may_fail
        if unchecked or op.may_overflow:
            node.thread = current_thread()
            self.effects.append(node)
        if self.effects and not unchecked:
            unchecked = any(map(_is_unchecked, inputs))
        if len(op.results) == 1:  # As most are. A comprehension costs a call.
            return [Value(op.results[0], None, node, 0, unchecked)]
        return [Value(type_, None, node, index, unchecked) for index, type_ in enumerate(op.results)]


_is_unchecked = attrgetter("unchecked")
_SCALAR_TYPES = {kind: Type((), np.dtype(kind), host=True) for kind in (bool, int, float, complex)}
_UINT64 = Type((), np.dtype(np.uint64), host=True)


def scalar(number: bool | int | float | complex) -> Value:
    kind = type(number)
    return Value(_UINT64 if kind is int and number >= 1 << 63 else _SCALAR_TYPES[kind], number)  # type: ignore[operator]


def link(
    trace: Trace,
    outputs: Sequence[Value],
    inputs: Iterable[Value] = (),
    effects: Iterable[Node] | None = None,
) -> tuple[Graph, list[Value]]:
    """The graph that computes `outputs` and the flags of `effects`, and its inputs, starting with `inputs`.

    By default those are all the trace's effects.
    """
    nodes = set(trace.effects if effects is None else effects)
    nodes.update(v.node for v in outputs if v.node is not None and v.node.trace is trace)
    stack = list(nodes)
    while stack:
        for value in stack.pop().inputs:
            node = value.node
            if node is not None and node not in nodes and node.trace is trace:
                nodes.add(node)
                stack.append(node)
    ordered = sorted(nodes, key=attrgetter("serial"))

    leaves = dict.fromkeys(inputs)
    leaves.update((v, None) for node in ordered for v in node.inputs if v.node not in nodes)
    leaves.update((v, None) for v in outputs if v.node not in nodes)
    leaf_number = {value: number for number, value in enumerate(leaves)}
    first_result: dict[Node | None, int] = {}
    count = len(leaves)
    for node in ordered:
        first_result[node] = count
        count += len(node.op.results)

    def number(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple([leaf_number[v] if v in leaf_number else first_result[v.node] + v.index for v in values])

    body = tuple([(node.op, number(node.inputs)) for node in ordered])
    return Graph(tuple([value.type for value in leaves]), body, number(outputs)), list(leaves)
