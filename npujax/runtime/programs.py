"""What to run for a graph: as a rule one program, but a few where one would take too long to compile."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from npujax.graph import Graph, Op
from npujax.graph.split import split
from npujax.runtime.compiler import Outcome, Program

MAX_PROGRAMS = 1024
MIN_NODES = 64
"""A shorter graph compiles fast enough as a whole."""
MAX_REWRITES = 4
MAX_TURNS = 64
TURNS_PER_PIECE = 8
"""A loop of more than `MAX_TURNS` is run in pieces of this many, which are mostly one program."""
PLAIN_TURN = 1 / 8
"""What a pointwise op whose value is used once counts as."""
MAX_CHANGED = 0.35
MIN_GAP = 8
"""Fewer unchanged nodes than this, between changed ones, are not worth a program of their own."""

whole = functools.lru_cache(maxsize=MAX_PROGRAMS)(Program)


@functools.lru_cache(maxsize=64)
def _first_ops(skeleton: Hashable) -> list[Op]:
    """The ops of the first graph that had these op names, wired this way. The caller fills it."""
    return []


def _users(graph: Graph) -> Counter[int]:
    return Counter([*graph.outputs, *(arg for _, args in graph.nodes for arg in set(args))])


def _between_rewrites(graph: Graph) -> list[int]:
    """Where to cut a loop that reads one part of a storage and writes another, as `x[i] = x[i - 1] + 1` does.

    XLA may fuse each write into both the read and the write that follow it: the work doubles with each turn.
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


def _between_turns(graph: Graph, turns: int) -> list[int]:
    """Where to cut an unrolled loop of pointwise ops, or one that checks something in each turn.

    XLA recomputes a cheap value in every user, and so the whole chain behind it: the work is quadratic.
    With one user each it is still one kernel, which takes more than linear time to compile.
    """
    users = _users(graph)
    forks: dict[int, float] = {}
    cuts, checks = [], 0
    for position, (op, args, results) in enumerate(graph.numbered()):
        behind = max((forks.get(arg, 0) for arg in args), default=0) if op.pointwise else 0
        checks += op.may_fail
        if max(behind, checks) > turns:
            cuts.append(position)
            forks.clear()
            behind, checks = 0, op.may_fail
        forks.update((result, behind + (1 if users[result] > 1 else PLAIN_TURN)) for result in results)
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


def _run_alone(op: Op, operands: list[Any], device: Any) -> Outcome:
    spoilt = [x for x in operands if isinstance(x, Exception)]
    if op.name == "guard":
        return Outcome([operands[0 if isinstance(operands[1], Exception) else 1]])
    if spoilt:
        return Outcome(spoilt[:1] * len(op.results))
    numbers = tuple(range(len(operands) + len(op.results)))
    alone = Graph(op.operands, ((op, numbers[: len(operands)]),), numbers[len(operands) :])
    try:
        return whole(alone, (), device)(operands)
    except Exception as error:
        error.add_note(f"while running {op.name}")
        return Outcome([error] * len(op.results), error)


def run_each(graph: Graph, data: Sequence[Any], device: Any) -> Outcome:
    """Run a graph that failed node by node, so that the op at fault costs only its own dependants."""
    values, error, overflowed = list(data), None, False
    for op, args in graph.nodes:
        outcome = _run_alone(op, [values[arg] for arg in args], device)
        values += outcome.outputs
        error, overflowed = error or outcome.error, overflowed or outcome.overflowed
    return Outcome([values[output] for output in graph.outputs], error, overflowed)


class Pieces:
    def __init__(self, graph: Graph, cuts: Sequence[int], device: Any) -> None:
        self._graph, self._device = graph, device
        self._pieces = [(piece, compiled(piece.graph, (), device)) for piece in split(graph, cuts)]

    def __call__(self, data: Sequence[Any]) -> Outcome:
        values, overflowed = dict(enumerate(data)), False
        for piece, program in self._pieces:
            outcome = program([values[number] for number in piece.reads])
            if outcome.error is not None:  # A piece cannot tell which later writes the error has to undo.
                return run_each(self._graph, data, self._device)
            overflowed |= outcome.overflowed
            values.update(zip(piece.writes, outcome.outputs))
            for number in piece.last_reads:
                del values[number]
        return Outcome([values[number] for number in self._graph.outputs], None, overflowed)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def compiled(graph: Graph, donated: tuple[int, ...], device: Any) -> Callable[[Sequence[Any]], Outcome]:
    cuts = _between_rewrites(graph)
    if not cuts and len(graph.nodes) >= MIN_NODES:
        if _between_turns(graph, MAX_TURNS):
            cuts = _between_turns(graph, TURNS_PER_PIECE)
        elif not donated:
            cuts = _around_changes(graph)
    return Pieces(graph, cuts, device) if cuts else whole(graph, donated, device)
