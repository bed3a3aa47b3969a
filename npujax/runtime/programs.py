"""The executor that runs graphs as XLA programs."""

from __future__ import annotations

import contextlib
import functools
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from npujax.graph import Graph, Op
from npujax.graph.split import split
from npujax.runtime import partition, xla
from npujax.runtime.compiler import Program
from npujax.runtime.executor import Outcome
from npujax.runtime.metrics import counters

MAX_PROGRAMS = 1024
MAX_AWAITED = 4096
"""`wait` looks at this many of the latest outputs. Programs finish in order, so they stand for the rest."""

_REJECTIONS = (jax.errors.JaxRuntimeError, NotImplementedError, torch.OutOfMemoryError)
"""How XLA declines a program that is in order: it lacks the memory, or an op on this platform."""

uncut = functools.lru_cache(maxsize=MAX_PROGRAMS)(Program)


def _run_alone(op: Op, operands: list[Any], device: Any) -> Outcome:
    errors = [x for x in operands if isinstance(x, Exception)]
    if op.name == "rollback":
        return Outcome([operands[0 if isinstance(operands[1], Exception) else 1]])
    if errors:
        return Outcome(errors[:1] * len(op.results))
    numbers = tuple(range(len(operands) + len(op.results)))
    alone = Graph(op.operands, ((op, numbers[: len(operands)]),), numbers[len(operands) :])
    try:
        return uncut(alone, (), device)(operands)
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
    cuts = partition.cuts(graph, donates=bool(donated))
    return Pieces(graph, cuts, device) if cuts else uncut(graph, donated, device)


class XlaExecutor:
    place = staticmethod(xla.device)
    check_fits = staticmethod(xla.check_fits)

    def __init__(self) -> None:
        self.span: Callable[[str], Any] = contextlib.nullcontext
        self._running: deque[weakref.ref[jax.Array]] = deque(maxlen=MAX_AWAITED)

    def upload(self, array: Any, index: int) -> jax.Array:
        return xla.put(array, xla.device(index))

    def run(self, graph: Graph, inputs: Sequence[Any], donated: tuple[int, ...], index: int) -> Outcome:
        device = xla.device(index)
        if len(xla.devices()) > 1:
            inputs = [xla.put(x, device) if getattr(x, "device", device) != device else x for x in inputs]
        try:
            with self.span("npujax::compile"):
                program = compiled(graph, donated, device)
            with self.span("npujax::execute"):
                outcome = program(inputs)
        except Exception as error:
            counters.reruns += 1
            outcome = run_each(graph, inputs, device)
            if not isinstance(error, _REJECTIONS):
                outcome = outcome._replace(
                    warning=f"A graph of {len(graph.nodes)} ops failed through a bug in npujax, and was run "
                    f"again op by op. Please report this:\n{traceback.format_exc()}"
                )
        self._running += [weakref.ref(x) for x in outcome.outputs if isinstance(x, jax.Array)]
        return outcome

    def wait(self) -> None:
        jax.block_until_ready([x for ref in self._running if (x := ref()) is not None and not x.is_deleted()])
        self._running.clear()
