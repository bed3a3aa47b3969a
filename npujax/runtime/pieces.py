"""A graph as a row of programs, most of which are one and the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npujax import graph as ir
from npujax.graph import Graph
from npujax.graph.split import Piece, split
from npujax.runtime import partition
from npujax.runtime.executor import reusable


class Schedule(NamedTuple):
    graph: Graph
    """The graph that was cut, in which captured ops stand open."""
    vectors: list[int]
    """The inputs that hold the numbers of captured ops. Those numbers are the graph's further inputs."""
    cuts: tuple[int, ...]
    pieces: list[Piece]
    donated: list[tuple[int, ...]]


def _donations(graph: Graph, pieces: Sequence[Piece], donated: Collection[int]) -> list[tuple[int, ...]]:
    """What each piece is the last to read. Only what most equal pieces can give counts, so that they stay equal."""
    types = graph.types()

    def spare(piece: Piece) -> list[int]:
        ours = {x for x in piece.last_reads if x >= len(graph.inputs) or x in donated}
        return [position for position, x in enumerate(piece.reads) if x in ours]

    kinds = {kind: number for number, kind in enumerate(dict.fromkeys(piece.graph for piece in pieces))}
    offers = [(kinds[piece.graph], piece, spare(piece)) for piece in pieces]
    count = Counter(kind for kind, _, _ in offers)
    votes = Counter((kind, position) for kind, _, positions in offers for position in positions)
    return [
        reusable(
            ((i, piece.graph.inputs[i]) for i in positions if 2 * votes[kind, i] > count[kind]),
            (types[x] for x in piece.writes),
        )
        for kind, piece, positions in offers
    ]


def schedule(graph: Graph, donated: tuple[int, ...] = (), cuts: tuple[int, ...] = ()) -> Schedule | None:
    """None for a graph that is best compiled whole. `cuts` are those that the caller insists on."""
    vectors: list[int] = []
    if not cuts and any(op.body is not None or op.name == "unstack" for op, _ in graph.nodes):
        graph, vectors = ir.spread_scalars(ir.inline(graph))
        graph = ir.separate_outputs(ir.prune(graph))
    if not (cuts := partition.cuts(graph, cuts)):
        return None
    pieces = split(graph, cuts)
    return Schedule(graph, vectors, cuts, pieces, _donations(graph, pieces, set(donated)))
