"""Where to cut a graph that would take too long to compile as one program. That follows from the graph alone."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from npujax.graph import Graph
from npujax.graph.repeats import Repeat, repeats
from npujax.graph.split import split
from npujax.runtime.tiers import is_light, is_small


class _Limits(NamedTuple):
    shortest: int
    """A shorter period is taken several times over, so that a piece is worth a call."""
    saving: int
    """The nodes that sharing a piece has to spare the compiler."""
    longest: int
    """Past this length, compile time grows faster than the graph does."""


_LIGHT, _HEAVY = _Limits(16, 48, 256), _Limits(64, 512, 1536)
"""Cutting a training step of large arrays at each layer slows it by about 5%, so that has to save seconds."""

FUSION_REACH = 16
"""A value that is used this soon after it is made would not have been stored, were it not for a cut."""
MAX_REWRITES = 4
MAX_ITERATIONS = 64
ITERATIONS_PER_PIECE = 8
"""A loop of more than `MAX_ITERATIONS` is run in pieces of this many, which are mostly one program."""
PLAIN_ITERATION = 1 / 8
"""What a pointwise op whose value is used once counts as."""


def _users(graph: Graph) -> Counter[int]:
    return Counter([*graph.outputs, *(arg for _, args in graph.nodes for arg in set(args))])


def _narrowest(graph: Graph, first: int, last: int) -> int:
    """The earliest cut from `first` to `last` that has the fewest bytes stored for its sake."""
    types = graph.types()
    made_at: dict[int, int] = {}
    stored = np.zeros(len(graph.nodes) + 1)
    for position, (_, args, results) in enumerate(graph.numbered()):
        if first - FUSION_REACH <= position <= last + FUSION_REACH:
            for arg in made_at.keys() & args:
                if position - made_at[arg] <= FUSION_REACH:
                    stored[made_at[arg] + 1 : position + 1] += types[arg].nbytes
            made_at.update(dict.fromkeys(results, position))
    return first + int(stored[first : last + 1].argmin())


def _between_repeats(graph: Graph, limits: _Limits) -> list[int]:
    """Where to cut a stack of layers, so that each is the same program."""

    def shared(repeat: Repeat) -> tuple[int, int, int]:
        """How long a piece is, how far apart two start, and how many there are."""
        span, stride = repeat.stop - repeat.start, -(-limits.shortest // repeat.period) * repeat.period
        return (stride, stride, span // stride) if span >= 2 * stride else (span - stride, stride, 2)

    def saving(repeat: Repeat) -> int:
        length, _, count = shared(repeat)
        return length * (count - 1)

    best = max(repeats([op for op, _ in graph.nodes]), key=saving, default=None)
    if best is None or saving(best) < limits.saving:
        return []
    length, stride, count = shared(best)
    first = _narrowest(graph, best.start, best.stop - stride * (count - 1) - length)
    edges = {first + stride * turn + edge for turn in range(count) for edge in (0, length)}
    return sorted(edges - {0, len(graph.nodes)})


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


def _after_draws(graph: Graph) -> list[int]:
    """Where to cut off random inputs. They need optimised code, and the light model that reads them does not."""
    for end in range(len(graph.nodes), 0, -1):
        op, _ = graph.nodes[end - 1]
        if op.is_random and not any(type_.shape for type_ in op.operands):
            return [end] if len(graph.nodes) - end >= _LIGHT.shortest and is_light(graph) else []
    return []


def _coarse_cuts(graph: Graph) -> list[int]:
    length, limits = len(graph.nodes), _LIGHT if is_light(graph) or is_small(graph) else _HEAVY
    if found := (length > limits.saving and _between_repeats(graph, limits)) or _between_rewrites(graph):
        return found
    if length > limits.longest:
        return [_narrowest(graph, length * 3 // 8, length * 5 // 8)]
    if length >= MAX_ITERATIONS and _between_iterations(graph, MAX_ITERATIONS):
        return _between_iterations(graph, ITERATIONS_PER_PIECE)
    return _after_draws(graph)


@functools.lru_cache(maxsize=256)
def cuts(graph: Graph, given: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The positions of the nodes that start a new piece, among them those `given`. A short graph has none."""
    if not (coarse := given or _coarse_cuts(graph)):
        return ()
    pieces = zip([0, *coarse], split(graph, coarse))
    finer = ([start, *(start + cut for cut in cuts(piece.graph))] for start, piece in pieces)
    return tuple(itertools.chain(*finer))[1:]
