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
import numpy as np
import torch

from npujax.graph import Graph, Op, Type
from npujax.runtime import capacity, weights, xla
from npujax.runtime.executable import Program, build
from npujax.runtime.executor import Outcome
from npujax.runtime.fallbacks import announce
from npujax.runtime.metrics import counters
from npujax.runtime.pieces import Schedule, schedule

MAX_PROGRAMS = 1024
MAX_AWAITED = 4096
"""`wait` looks at this many of the latest outputs. Programs finish in order, so they stand for the rest."""

_REJECTIONS = (jax.errors.JaxRuntimeError, NotImplementedError, torch.OutOfMemoryError)
"""How XLA declines a program that is in order: it lacks the memory, or an op on this platform."""

_program = functools.lru_cache(maxsize=MAX_PROGRAMS)(Program)


def uncut(graph: Graph, donated: tuple[int, ...], device: Any) -> Program:
    if (program := _program(graph, donated, device)).executable is None:
        build([program])
    return program


def _run_on_the_host(alone: Graph, operands: list[Any], device: Any) -> Outcome:
    """An op that an accelerator lacks, such as `eig` on a TPU, is a counted fallback to XLA's CPU back end."""
    ((op, _),) = alone.nodes
    for type_ in op.results:
        xla.check_dtype(type_.dtype, device)
    announce(op.name, op.operands, f"cannot be compiled for {device.device_kind}")
    data = [
        x if type_.host else xla.put(np.asarray(x), xla.host()) for x, type_ in zip(operands, op.operands)
    ]
    outcome = uncut(alone, (), xla.host())(data)
    return outcome._replace(
        outputs=[x if isinstance(x, Exception) else xla.put(x, device) for x in outcome.outputs]
    )


def _run_alone(op: Op, operands: list[Any], device: Any) -> Outcome:
    errors = [x for x in operands if isinstance(x, Exception)]
    if op.name == "rollback":
        return Outcome([operands[0 if isinstance(operands[1], Exception) else 1]])
    if errors:
        return Outcome(errors[:1] * len(op.results))
    numbers = tuple(range(len(operands) + len(op.results)))
    alone = Graph(op.operands, ((op, numbers[: len(operands)]),), numbers[len(operands) :])
    try:
        try:
            return uncut(alone, (), device)(operands)
        except NotImplementedError:
            if device == xla.host():
                raise
            return _run_on_the_host(alone, operands, device)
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
    # A rollback passes on its operand, and two tensors may not own one buffer: one of them could donate it.
    outputs = [values[output] for output in graph.outputs]
    passed_on = {results[0] for op, _, results in graph.numbered() if op.name == "rollback"}
    for i, output in enumerate(graph.outputs):
        if output in passed_on and not isinstance(outputs[i], Exception):
            outputs[i] = xla.put(np.array(outputs[i]), device)
    return Outcome(outputs, error, overflowed)


def _rerun(graph: Graph, data: Sequence[Any], device: Any, error: Exception) -> Outcome:
    counters.reruns += 1
    outcome = run_each(graph, data, device)
    if isinstance(error, _REJECTIONS):
        return outcome
    return outcome._replace(
        warning=f"A graph of {len(graph.nodes)} ops failed through a bug in npujax, and was run "
        f"again op by op. Please report this:\n{''.join(traceback.format_exception(error))}"
    )


class Pieces:
    def __init__(self, plan: Schedule, device: Any) -> None:
        self._plan, self._device = plan, device
        self._programs = [
            _program(piece.graph, gifts, device) for piece, gifts in zip(plan.pieces, plan.donated)
        ]
        build(self._programs)

    def __call__(self, data: Sequence[Any]) -> Outcome:
        numbers = [number for vector in self._plan.vectors for number in np.asarray(data[vector]).tolist()]
        values, error, overflowed, warning = dict(enumerate([*data, *numbers])), None, False, None
        for piece, program in zip(self._plan.pieces, self._programs):
            inputs = [values[number] for number in piece.reads]
            try:
                lacking = error is not None and any(isinstance(x, Exception) for x in inputs)
                outcome = run_each(piece.graph, inputs, self._device) if lacking else program(inputs)
            except (
                Exception
            ) as failure:  # Earlier pieces have used up inputs, so only this one can run again.
                outcome = _rerun(piece.graph, inputs, self._device, failure)
            error, warning = error or outcome.error, warning or outcome.warning
            overflowed |= outcome.overflowed
            values.update(zip(piece.writes, outcome.outputs))
            for number in piece.last_reads:
                del values[number]
        return Outcome([values[number] for number in self._plan.graph.outputs], error, overflowed, warning)


def _with_weights_prepared(
    hoisted: weights.Hoisted, donated: tuple[int, ...], device: Any
) -> Callable[[Sequence[Any]], Outcome]:
    recipes = [(source, _program(graph, (), device)) for source, graph in hoisted.recipes]
    build(program for _, program in recipes)
    rest = _scheduled(hoisted.graph, donated, device)
    return lambda data: rest([*data, *(weights.shelf.get(data[source], how) for source, how in recipes)])


def _scheduled(
    graph: Graph, donated: tuple[int, ...], device: Any, cuts: tuple[int, ...] = ()
) -> Callable[[Sequence[Any]], Outcome]:
    plan = schedule(graph, donated, cuts)
    return uncut(graph, donated, device) if plan is None else Pieces(plan, device)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def compiled(
    graph: Graph, donated: tuple[int, ...], device: Any, cuts: tuple[int, ...] = ()
) -> Callable[[Sequence[Any]], Outcome]:
    if not cuts and (hoisted := weights.hoist(graph, device)) is not None:
        return _with_weights_prepared(hoisted, donated, device)
    return _scheduled(graph, donated, device, cuts)


class XlaExecutor:
    place = staticmethod(xla.device)
    check_fits = staticmethod(xla.check_fits)

    def __init__(self) -> None:
        self.span: Callable[[str], Any] = contextlib.nullcontext
        self._running: deque[weakref.ref[jax.Array]] = deque(maxlen=MAX_AWAITED)

    def holds(self, type_: Type) -> bool:
        return True

    def upload(self, array: Any, index: int) -> jax.Array:
        return xla.put(array, xla.device(index))

    def run(self, graph: Graph, inputs: Sequence[Any], donated: tuple[int, ...], index: int) -> Outcome:
        device = xla.device(index)
        if (roomy := capacity.give_room(graph, inputs)) is None:
            return self._run(graph, inputs, donated, device)
        data = [
            capacity.fitted(x, t.shape, device) if t.shape else x for x, t in zip(inputs, roomy.graph.inputs)
        ]
        # A failed check quotes true lengths, so the graph is then run again as it is, and needs its inputs.
        checked = any(op.may_fail for op, _ in graph.nodes)
        donated = () if checked else tuple(i for i in donated if roomy.graph.inputs[i] is graph.inputs[i])
        outcome = self._run(roomy.graph, data + roomy.numbers, donated, device, roomy.cuts)
        if outcome.error is None or not checked:
            return outcome._replace(outputs=roomy.results(outcome.outputs, device))
        exact = [xla.put(np.asarray(x), device) if type(x) is capacity.Padded else x for x in inputs]
        return self._run(graph, exact, (), device)

    def _run(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        donated: tuple[int, ...],
        device: Any,
        cuts: tuple[int, ...] = (),
    ) -> Outcome:
        if len(xla.devices()) > 1:
            inputs = [xla.put(x, device) if getattr(x, "device", device) != device else x for x in inputs]
        try:
            with self.span("npujax::compile"):
                program = compiled(graph, donated, device, cuts)
            with self.span("npujax::execute"):
                outcome = program(inputs)
        except Exception as error:
            outcome = _rerun(graph, inputs, device, error)
        self._running += [weakref.ref(x) for x in outcome.outputs if isinstance(x, jax.Array)]
        return outcome

    def wait(self) -> None:
        jax.block_until_ready([x for ref in self._running if (x := ref()) is not None and not x.is_deleted()])
        self._running.clear()
