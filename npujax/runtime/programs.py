"""What to run for a graph: one program, or, for a near copy of an earlier graph, a few that mostly exist.

Each step of token-by-token decoding is a new graph, because its cache is one position longer. But only the
attention ops differ. Cut around those, the graph is a handful of pieces that all layers and steps share, and
one small new one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from npujax.graph import Graph, Op
from npujax.graph.split import split
from npujax.runtime.compiler import Outcome, Program

MAX_PROGRAMS = 1024
MIN_NODES = 64
"""A shorter graph compiles fast enough as a whole."""
MAX_CHANGED = 0.35
MIN_GAP = 8
"""Fewer unchanged nodes than this, between changed ones, are not worth a program of their own."""

whole = functools.lru_cache(maxsize=MAX_PROGRAMS)(Program)


@functools.lru_cache(maxsize=64)
def _first_ops(skeleton: Hashable) -> list[Op]:
    """The ops of the first graph that had these op names, wired this way. The caller fills it."""
    return []


def _cuts(graph: Graph) -> list[int]:
    ops = [op for op, _ in graph.nodes]
    first = _first_ops(tuple((op.name, args) for op, args in graph.nodes))
    first += ops[len(first) :]
    changed = [position for position, op in enumerate(ops) if op is not first[position]]
    if not 0 < len(changed) <= MAX_CHANGED * len(ops):
        return []
    gaps = [(a + 1, b) for a, b in itertools.pairwise([-1, *changed, len(ops)]) if b - a > MIN_GAP]
    return [edge for gap in gaps for edge in gap if 0 < edge < len(ops)]


class Pieces:
    def __init__(self, graph: Graph, cuts: Sequence[int], device: Any) -> None:
        self._graph, self._device = graph, device
        self._pieces = [(piece, whole(piece.graph, (), device)) for piece in split(graph, cuts)]

    def __call__(self, data: Sequence[Any]) -> Outcome:
        values, overflowed = dict(enumerate(data)), False
        for piece, program in self._pieces:
            outcome = program([values[number] for number in piece.reads])
            if outcome.error is not None:  # Only the whole graph knows all that an error spoils.
                return whole(self._graph, (), self._device)(data)
            overflowed |= outcome.overflowed
            values.update(zip(piece.writes, outcome.outputs))
            for number in piece.last_reads:
                del values[number]
        return Outcome([values[number] for number in self._graph.outputs], None, overflowed)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def compiled(graph: Graph, donated: tuple[int, ...], device: Any) -> Callable[[Sequence[Any]], Outcome]:
    cuts = _cuts(graph) if len(graph.nodes) >= MIN_NODES and not donated else []
    return Pieces(graph, cuts, device) if cuts else whole(graph, donated, device)
