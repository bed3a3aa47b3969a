"""The queue of recorded work, and the decision of when to run it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from npujax import settings
from npujax.graph import Graph, Op, Trace, Type, Value, link
from npujax.runtime import xla
from npujax.runtime.compiler import compiled

MAX_NODES = 4096
"""A trace that nobody reads is run at about this length."""
MAX_UPLOADED = 512 << 20
"""Or when pending work may be keeping this many bytes of uploads alive."""
MIN_DONATED = 64 << 10
"""Smaller buffers are not worth a program of their own that reuses them."""


class ValueNeeded(BaseException):
    """Code under capture tried to read a value. Not an Exception, so that the code does not swallow it."""


class Stream:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.trace = self._pending = Trace()
        self._uploaded = 0
        self.last: Op | None = None  # The op of the latest call.
        self._cut_at: Op | None = None
        self._running: deque[weakref.ref[jax.Array]] = deque(maxlen=MAX_NODES)  # The latest outputs.
        self.observers: list[list[Graph]] = []

    @property
    def capturing(self) -> bool:
        return self.trace is not self._pending

    @contextlib.contextmanager
    def capture(self, trace: Trace) -> Iterator[None]:
        """Record into `trace`, and run nothing."""
        with self.lock:
            outer, self.trace = self.trace, trace
            try:
                yield
            finally:
                self.trace = outer

    def upload(self, array: np.ndarray | jax.Array) -> Value:
        self._uploaded += array.nbytes
        return Value(Type(array.shape, array.dtype), xla.put(array))

    def step(self) -> None:
        """Called at the end of each op, when every value that matters has a holder."""
        trace = self.trace
        if trace is not self._pending:
            return
        if settings.current().mode == "eager" or self._uploaded > MAX_UPLOADED:
            self.flush()
        elif trace.length >= MAX_NODES and (self.last is self._cut_at or trace.length >= MAX_NODES * 3 // 2):
            # Cutting a loop at the same op each time gives the same graph each time.
            self._cut_at = self.last
            self.flush()

    def fetch(self, value: Value) -> jax.Array:
        """A read: runs all that is pending, and raises its first error."""
        self.flush(value)
        if value.error is not None:
            raise stale(value.error)
        return value.data

    def synchronize(self) -> None:
        with self.lock:
            self.flush()
            jax.block_until_ready(
                [a for ref in self._running if (a := ref()) is not None and not a.is_deleted()]
            )
            self._running.clear()

    def flush(self, *wanted: Value) -> None:
        with self.lock:
            if self.capturing:
                raise ValueNeeded
            trace = self.trace
            outputs = [*trace.live, *(v for v in wanted if v.node is not None and v not in trace.live)]
            error = self._run(trace, outputs) if outputs or trace.effects else None
            self.trace = self._pending = Trace()
            self._uploaded = 0
            if error is not None:
                raise error

    def _run(self, trace: Trace, outputs: list[Value]) -> Exception | None:
        outputs.sort(key=lambda value: (value.node.serial, value.index))  # type: ignore[union-attr]
        graph, inputs = link(trace, outputs)
        for seen in self.observers:
            seen.append(graph)
        data = [value.data for value in inputs]
        try:
            results, spoilt, error = compiled(graph, _donations(inputs, outputs))(data)
        except Exception:
            results, spoilt, error = _run_each(graph, data)
        for i, (value, result) in enumerate(zip(outputs, results)):
            value.resolve(None if i in spoilt else result, spoilt.get(i))
        self._running += [weakref.ref(value.data) for value in outputs if value.data is not None]
        return error


def stale(error: Exception) -> Exception:
    return type(error)(f"this tensor has no value, because an op that it depends on failed: {error}")


def _donations(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[int, ...]:
    """The inputs that in-place ops have replaced, as far as there are outputs to take over their buffers."""
    spare = [
        i for i, v in enumerate(inputs) if v.overwritten and not v.holders and v.type.nbytes >= MIN_DONATED
    ]
    if not spare:
        return ()
    room = Counter(value.type for value in outputs)
    donated = []
    for i in spare:
        room[inputs[i].type] -= 1
        if room[inputs[i].type] >= 0:
            donated.append(i)
    return tuple(donated)


def _run_each(graph: Graph, data: list[Any]) -> tuple[list[Any], dict[int, Exception], Exception | None]:
    """Run a graph that XLA rejected node by node, so that the op at fault costs only its own dependants."""
    values = list(data)
    errors = []
    for op, args in graph.nodes:
        operands = [values[arg] for arg in args]
        cause = next((x for x in operands if isinstance(x, Exception)), None)
        if op.name == "guard":
            values.append(operands[0 if isinstance(operands[1], Exception) else 1])
            continue
        if cause is None:
            count = len(args)
            alone = Graph(
                op.operands, ((op, tuple(range(count))),), tuple(range(count, count + len(op.results)))
            )
            try:
                results, _, cause = compiled(alone, ())(operands)
            except Exception as error:
                error.add_note(f"while running {op.name}")
                cause = error
            errors += [cause] if cause is not None else []
        values += results if cause is None else [cause] * len(op.results)
    outputs = [values[output] for output in graph.outputs]
    return (
        outputs,
        {i: x for i, x in enumerate(outputs) if isinstance(x, Exception)},
        next(iter(errors), None),
    )


stream = Stream()
