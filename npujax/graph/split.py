"""Cutting a graph into consecutive pieces, each a graph of its own."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from npujax.graph.ir import Graph

MAX_SPARE_OUTPUTS = 4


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
    return _made_equal(pieces[::-1], [nodes[start][2].start for start in (0, *cuts)])


def _made_equal(pieces: list[Piece], first_results: list[int]) -> list[Piece]:
    """The last layer of a model hands on a value or two less than the rest. It can share their program anyway."""
    wanted: dict[Hashable, set[int]] = {}
    unions = [wanted.setdefault((piece.graph.inputs, piece.graph.nodes), set()) for piece in pieces]
    for piece, union in zip(pieces, unions):
        union.update(piece.graph.outputs)
    for i, (piece, union) in enumerate(zip(pieces, unions)):
        if 0 < len(union) - len(piece.writes) <= MAX_SPARE_OUTPUTS:
            outputs = tuple(sorted(union))
            writes = tuple(output - len(piece.reads) + first_results[i] for output in outputs)
            spare = tuple(value for value in writes if value not in piece.writes)
            pieces[i] = Piece(
                piece.graph._replace(outputs=outputs), piece.reads, writes, piece.last_reads + spare
            )
    return pieces
