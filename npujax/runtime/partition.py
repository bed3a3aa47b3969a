"""Where to cut a graph that would take too long to compile as one program."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable

from npujax.graph import Graph, Op

MIN_NODES = 64
"""A shorter graph compiles fast enough in one piece."""
MAX_REWRITES = 4
MAX_ITERATIONS = 64
ITERATIONS_PER_PIECE = 8
"""A loop of more than `MAX_ITERATIONS` is run in pieces of this many, which are mostly one program."""
PLAIN_ITERATION = 1 / 8
"""What a pointwise op whose value is used once counts as."""
MAX_CHANGED = 0.35
MIN_GAP = 8
"""Fewer unchanged nodes than this, between changed ones, are not worth a program of their own."""


@functools.lru_cache(maxsize=64)
def _first_ops(skeleton: Hashable) -> list[Op]:
    """The ops of the first graph that had these op names, wired this way. The caller fills it."""
    return []


def _users(graph: Graph) -> Counter[int]:
    return Counter([*graph.outputs, *(arg for _, args in graph.nodes for arg in set(args))])


def _between_rewrites(graph: Graph) -> list[int]:
    """Where to cut a loop that reads one part of a storage and writes another, as `x[i] = x[i - 1] + 1` does.

    XLA may fuse each write into both the read and the write that follow it: the work doubles each time.
    """
    users, cuts = _users(graph), []
    depths: dict[int, int] = {}
    for position, (op, args, results) in enumerate(graph.numbered()):
        if op.name == "update":
            if depths.get(args[0], 0) == MAX_REWRITES:
                cuts.append(position)
                depths.clear()
            depths[results[0]] = depths.get(args[0], 0) + (users[results[0]] > 1)
    return cuts


def _between_iterations(graph: Graph, limit: int) -> list[int]:
    """Where to cut an unrolled loop of pointwise ops, or one that checks something in each iteration.

    XLA recomputes a cheap value in every user, and so the whole chain behind it: the work is quadratic.
    With one user each it is still one kernel, which takes more than linear time to compile.
    """
    users = _users(graph)
    forks: dict[int, float] = {}
    cuts, checks = [], 0
    for position, (op, args, results) in enumerate(graph.numbered()):
        behind = max((forks.get(arg, 0) for arg in args), default=0) if op.pointwise else 0
        checks += op.may_fail
        if max(behind, checks) > limit:
            cuts.append(position)
            forks.clear()
            behind, checks = 0, op.may_fail
        forks.update((result, behind + (1 if users[result] > 1 else PLAIN_ITERATION)) for result in results)
    return cuts


def _around_changes(graph: Graph) -> list[int]:
    """Where to cut a near copy of an earlier graph.

    Each step of token-by-token decoding is a new graph, because its cache is one position longer. But only the
    attention ops differ. Cut around those, it is a few pieces that all layers and steps share, and a new one.
    """
    ops = [op for op, _ in graph.nodes]
    first = _first_ops(tuple((op.name, args) for op, args in graph.nodes))
    first += ops[len(first) :]
    changed = [position for position, op in enumerate(ops) if op is not first[position]]
    if not 0 < len(changed) <= MAX_CHANGED * len(ops):
        return []
    gaps = [(a + 1, b) for a, b in itertools.pairwise([-1, *changed, len(ops)]) if b - a > MIN_GAP]
    return [edge for gap in gaps for edge in gap if 0 < edge < len(ops)]


def cuts(graph: Graph, *, donates: bool) -> list[int]:
    """The positions of the nodes that start a new piece. As a rule there are none."""
    found = _between_rewrites(graph)
    if found or len(graph.nodes) < MIN_NODES:
        return found
    if _between_iterations(graph, MAX_ITERATIONS):
        return _between_iterations(graph, ITERATIONS_PER_PIECE)
    return [] if donates else _around_changes(graph)
