"""The queue of recorded work, and the decision of when to run it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from npujax.config import settings
from npujax.graph import Graph, Op, Trace, Type, Value, link
from npujax.graph.repeats import repeats
from npujax.graph.trace import Node
from npujax.runtime.context import Context
from npujax.runtime.executor import Executor, Outcome, reusable
from npujax.runtime.failures import Failures, stale
from npujax.runtime.interrupts import Deferred

MAX_NODES = 4096
"""A trace that nobody reads is run at about this length."""
MAX_UPLOADED = 512 << 20
"""Or when pending work may be keeping this many bytes of uploads alive."""


class Observed(NamedTuple):
    graph: Graph
    inputs: list[Any]


class Recorder:
    executor: Executor
    """Set when the device loads. Another may take its place while no tensor has a value."""

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self.trace = Trace()
        self.context = Context()
        self.index = 0  # The npu that new storages belong to and that recorded work is meant for.
        self.observers: list[list[Observed]] = []  # Each is given every graph that runs.
        self.outside_work: list[
            Callable[[], None]
        ] = []  # Each finishes work of its own, such as collectives.
        self._failures = Failures()
        self._uploaded = 0
        self._overflowed = False
        self._end = 0  # The length at which a trace that has reached MAX_NODES is run.

    @property
    def capturing(self) -> bool:
        return self.context.capture is not None

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Record in a context that differs from the present one in these fields."""
        with self.lock:
            outer, trace = self.context, self.trace
            self.context, self.trace = dataclasses.replace(outer, **changes), changes.get("capture", trace)
            try:
                yield
            finally:
                self.context, self.trace = outer, trace if "capture" in changes else self.trace

    @contextlib.contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Record for `npu:index`."""
        with self.lock:
            outer = self.index
            self._move_to(index)
            try:
                yield
            finally:
                if self.context.depth:  # An op of the other device is still under way.
                    try:
                        self._move_to(outer)
                    finally:
                        self.index = outer

    @contextlib.contextmanager
    def observing(self) -> Iterator[list[Observed]]:
        """Collect the graphs that run in a block, whose end also ends one."""
        graphs: list[Observed] = []
        self.observers.append(graphs)
        try:
            yield graphs
            self.submit()
        finally:
            self.observers.pop()

    def _move_to(self, index: int) -> None:
        if index != self.index and self.executor.place(index) != self.executor.place(self.index):
            self.submit()
        self.index = index

    def record(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """Add the op of one call. What only carries data to it or from it goes straight to `trace`."""
        return self.trace.record(op, operands)

    def upload(self, array: Any) -> Value:
        self._uploaded += array.nbytes
        return Value(Type(array.shape, array.dtype), self.executor.upload(array, self.index))

    def step(self) -> None:
        """Called at the end of each op, when every value that matters has a holder."""
        context, length = self.context, self.trace.length
        if context.depth or context.capture is not None:
            return
        if settings.current().mode == "eager" or self._uploaded > MAX_UPLOADED:
            self.flush()
        elif length >= MAX_NODES:
            self._end = self._end or _end_of_the_layer(self.trace.ops)
            if length >= self._end:
                self.flush()

    def submit(self) -> None:
        """End the graph here, unless it is being captured."""
        if self.trace.length:
            with self.lock:
                if not self.capturing:
                    self.flush()

    def overflow_flag(self, *, clear: bool) -> bool:
        with self.lock:
            self.flush()
            flag, self._overflowed = self._overflowed, self._overflowed and not clear
        return flag

    def fetch(self, value: Value) -> Any:
        """A read: runs all that is pending, and raises the first error of this thread's ops."""
        self.flush(value)
        if value.error is not None:
            raise stale(value.error)
        return value.data

    def synchronize(self) -> None:
        for finish in self.outside_work:
            finish()
        with self.lock:
            self.flush(waiting=True)
            self.executor.wait()

    def at_exit(self) -> None:
        """The checks of other threads still run, since no read is left that would tell of their failure."""
        if not self.capturing and _checks(self.trace).keys() - {threading.main_thread()}:
            with self.lock:
                self._blame(self.trace)
        for thread in list(self._failures):
            self._failures.warn(thread)

    def flush(self, *wanted: Value, waiting: bool = False) -> None:
        with self.lock, Deferred():
            if self.context.capture is not None:
                raise self.context.capture.refuse_read()
            trace = self.trace
            outputs = [*trace.live, *(v for v in wanted if v.node is not None and v not in trace.live)]
            outcome = self._run(trace, outputs) if outputs or trace.effects else Outcome([])
            trace.effects.clear()  # They point back at it, and the cycle would keep their inputs alive.
            self.trace = Trace()
            self._uploaded = self._end = 0
            if outcome.warning is not None:
                warnings.warn(outcome.warning, RuntimeWarning, stacklevel=1)
            if self._failures:
                self._failures.deliver(waiting=waiting)

    def _run(self, trace: Trace, outputs: list[Value]) -> Outcome:
        outputs.sort(key=lambda value: (value.node.serial, value.index))  # type: ignore[union-attr]
        graph, inputs = link(trace, outputs)
        data = [value.data for value in inputs]
        for seen in self.observers:
            seen.append(Observed(graph, data))
        thread = threading.current_thread()
        is_mixed = any(node.thread is not thread and node.op.may_fail for node in trace.effects)
        outcome = self.executor.run(graph, data, () if is_mixed else _donations(inputs, outputs), self.index)
        if outcome.error is not None and not (is_mixed and self._blame(trace)):
            self._failures.setdefault(thread, outcome.error)
        for value, result in zip(outputs, outcome.outputs):
            value.resolve(result)
        self._overflowed |= outcome.overflowed
        return outcome

    def _blame(self, trace: Trace) -> bool:
        """Run each thread's checks by themselves, to learn whose fail. Tells whether any does."""
        found = False
        for thread, checks in _checks(trace).items():
            graph, inputs = link(trace, (), effects=checks)
            if error := self.executor.run(graph, [value.data for value in inputs], (), self.index).error:
                self._failures.setdefault(thread, error)
                found = True
        return found


def _checks(trace: Trace) -> dict[threading.Thread, list[Node]]:
    by_thread: dict[threading.Thread, list[Node]] = {}
    for node in trace.effects:
        if node.op.may_fail:
            by_thread.setdefault(node.thread, []).append(node)
    return by_thread


def _end_of_the_layer(ops: Sequence[Op]) -> int:
    """Where the layer or loop step that is under way will end. A loop cut there is the same graph each time."""
    going_on = [r for r in repeats(ops) if r.stop == len(ops) and r.stop - r.start >= 2 * r.period]
    start, stop, period = min(going_on, default=(0, len(ops), 1))
    return stop + (start - stop) % period


def _donations(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[int, ...]:
    """The inputs that in-place ops have replaced, as far as there are outputs to take over their buffers."""
    spare = [(i, value.type) for i, value in enumerate(inputs) if value.overwritten and not value.holders]
    return reusable(spare, (value.type for value in outputs)) if spare else ()


recorder = Recorder()
