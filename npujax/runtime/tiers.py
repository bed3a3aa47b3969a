"""How hard the compiler works on a program. That follows from the graph alone, and never from what ran before."""

from __future__ import annotations

import enum

from npujax.graph import Graph
from npujax.runtime.fusing import depends_on_the_optimiser

LIGHT = 1 << 12
"""With at most this many elements for each op, it takes hundreds of runs to earn back optimised code."""
SMALL = 1 << 17
"""A program whose arrays all have at most this many elements spends more time compiling than running."""


class Tier(enum.IntEnum):
    UNOPTIMISED = 0
    QUICK = 1
    FULL = 2


def is_light(graph: Graph) -> bool:
    work = sum(max([type_.size for type_ in op.operands + op.results], default=0) for op, _ in graph.nodes)
    return work <= LIGHT * len(graph.nodes)


def is_small(graph: Graph) -> bool:
    return all(type_.size <= SMALL for type_ in graph.types())


def tier_of(graph: Graph) -> Tier:
    """For a graph that is past the passes."""
    if is_light(graph) and not depends_on_the_optimiser(graph):
        return Tier.UNOPTIMISED
    return Tier.QUICK if is_small(graph) else Tier.FULL
