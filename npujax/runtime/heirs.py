"""Which output of a program takes over the buffer of which donated input.

JAX pairs those of one type in the order in which they come. If that gives a weight's buffer to the new value of
its optimizer's state, XLA has to copy both aside first.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from npujax import graph as ir
from npujax.graph import Graph, Type


def _ancestors(graph: Graph, donated: Sequence[int]) -> dict[int, int]:
    """The donated input that each value is a later state of. An in-place op has its targets first, and in order."""
    found, types = {x: x for x in donated}, graph.types()
    for _, args, results in graph.numbered():
        states = [arg for arg in args if arg in found]
        for result in results:
            if (old := next((arg for arg in states if types[arg] == types[result]), None)) is not None:
                found[result] = found[old]
                states.remove(old)
    return found


def output_order(graph: Graph, donated: Sequence[int]) -> list[int]:
    """The positions of the outputs, arranged so that each donated input is paired with its own last state."""
    graph = ir.inline(graph)
    ancestors, types = _ancestors(graph, donated), graph.types()
    by_age = sorted(enumerate(graph.outputs), key=lambda output: output[1])
    heirs = {ancestors[x]: position for position, x in by_age if x in ancestors}
    taken, others = set(heirs.values()), defaultdict[Type, deque[int]](deque)
    for position, x in enumerate(graph.outputs):
        if position not in taken:
            others[types[x]].append(position)
    first = [
        heirs[x] if x in heirs else others[types[x]].popleft()
        for x in sorted(donated)
        if x in heirs or others[types[x]]
    ]
    return first + sorted(position for rest in others.values() for position in rest)
