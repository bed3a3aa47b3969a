"""Cutting a graph into consecutive pieces, each a graph of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from npujax.graph.ir import Graph


class Piece(NamedTuple):
    """`reads` and `writes` give its inputs and outputs by their numbers in the uncut graph."""

    graph: Graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    last_reads: tuple[int, ...]
    """The values that nothing needs after it."""


def split(graph: Graph, cuts: Sequence[int]) -> list[Piece]:
    """A new piece starts at each node whose position is in `cuts`."""
    types, nodes = graph.types(), list(graph.numbered())
    needed_later = set(graph.outputs)
    pieces = []
    for start, stop in reversed(list(itertools.pairwise([0, *cuts, len(nodes)]))):
        made = range(nodes[start][2].start, nodes[stop - 1][2].stop)
        reads = tuple(
            dict.fromkeys(arg for _, args, _ in nodes[start:stop] for arg in args if arg not in made)
        )
        writes = tuple(value for value in made if value in needed_later)
        local = {value: number for number, value in enumerate([*reads, *made])}
        body = tuple((op, tuple(local[arg] for arg in args)) for op, args, _ in nodes[start:stop])
        piece = Graph(tuple(types[value] for value in reads), body, tuple(local[value] for value in writes))
        pieces.append(Piece(piece, reads, writes, tuple(set(reads) - needed_later)))
        needed_later.update(reads)
    return pieces[::-1]
