"""The queue of recorded work, and the decision of when to run it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from npujax.config import settings
from npujax.graph import Graph, Op, Trace, Type, Value, link
from npujax.runtime import xla
from npujax.runtime.interrupts import Deferred
from npujax.runtime.programs import compiled, run_each

MAX_NODES = 4096
"""A trace that nobody reads is run at about this length."""
MAX_UPLOADED = 512 << 20
"""Or when pending work may be keeping this many bytes of uploads alive."""
MIN_DONATED = 64 << 10
"""Smaller buffers are not worth a program of their own that reuses them."""


class ValueNeeded(BaseException):
    """Code under capture tried to read a value. Not an Exception, so that the code does not swallow it."""


class Symbolic(Trace):
    """A trace of tensors that have no values. It becomes the body of an op, and is never run itself."""

    def refuse_read(self) -> BaseException:
        return ValueNeeded()


class Stream:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.trace = Trace()
        self.index = 0  # The npu that new storages belong to and that recorded work is meant for.
        self.depth = 0  # How many kernels are under way, one inside the other.
        self._uploaded = 0
        self._overflowed = False
        self.last: Op | None = None  # The op of the latest call.
        self._cut_at: Op | None = None
        self._running: deque[weakref.ref[jax.Array]] = deque(maxlen=MAX_NODES)  # The latest outputs.
        self.span: Callable[[str], Any] = contextlib.nullcontext  # A profiler's way to time a phase.
        self.observers: list[list[Graph]] = []

    @property
    def capturing(self) -> bool:
        return type(self.trace) is not Trace

    @contextlib.contextmanager
    def capture(self, trace: Symbolic) -> Iterator[None]:
        """Record into `trace`, and run nothing."""
        with self.lock:
            outer, self.trace = self.trace, trace
            try:
                yield
            finally:
                self.trace = outer

    @contextlib.contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Record for `npu:index`. A graph runs on one XLA device, so a change of that ends it."""
        with self.lock:
            if xla.device(index) != xla.device(self.index):
                self.submit()
            outer, self.index = self.index, index
            try:
                yield
            finally:
                if self.depth and outer != index:  # An op of another device is still under way.
                    try:
                        if xla.device(index) != xla.device(outer):
                            self.submit()
                    finally:
                        self.index = outer

    def upload(self, array: np.ndarray | jax.Array) -> Value:
        self._uploaded += array.nbytes
        return Value(Type(array.shape, array.dtype), xla.put(array, xla.device(self.index)))

    def step(self) -> None:
        """Called at the end of each op, when every value that matters has a holder."""
        trace = self.trace
        if self.depth or type(trace) is not Trace:
            return
        if settings.current().mode == "eager" or self._uploaded > MAX_UPLOADED:
            self.flush()
        elif trace.length >= MAX_NODES and (self.last is self._cut_at or trace.length >= MAX_NODES * 3 // 2):
            # Cutting a loop at the same op each time gives the same graph each time.
            self._cut_at = self.last
            self.flush()

    def submit(self) -> None:
        """End the graph here, unless it is being captured."""
        with self.lock:
            if self.trace.length and not self.capturing:
                self.flush()

    def overflow_flag(self, *, clear: bool) -> bool:
        with self.lock:
            self.flush()
            flag, self._overflowed = self._overflowed, self._overflowed and not clear
        return flag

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
        with self.lock, Deferred():
            if isinstance(self.trace, Symbolic):
                raise self.trace.refuse_read()
            trace = self.trace
            outputs = [*trace.live, *(v for v in wanted if v.node is not None and v not in trace.live)]
            error = self._run(trace, outputs) if outputs or trace.effects else None
            trace.effects.clear()  # They point back at it, and the cycle would keep their inputs alive.
            self.trace = Trace()
            self._uploaded = 0
            if error is not None:
                raise error

    def _run(self, trace: Trace, outputs: list[Value]) -> Exception | None:
        outputs.sort(key=lambda value: (value.node.serial, value.index))  # type: ignore[union-attr]
        graph, inputs = link(trace, outputs)
        for seen in self.observers:
            seen.append(graph)
        data, device = [value.data for value in inputs], xla.device(self.index)
        if len(xla.devices()) > 1:
            data = [
                xla.put(x, device) if isinstance(x, jax.Array) and x.device != device else x for x in data
            ]
        try:
            with self.span("npujax::compile"):
                program = compiled(graph, _donations(inputs, outputs), device)
            with self.span("npujax::execute"):
                outcome = program(data)
        except Exception:
            outcome = run_each(graph, data, device)
        for value, result in zip(outputs, outcome.outputs):
            value.resolve(result)
        self._overflowed |= outcome.overflowed
        self._running += [weakref.ref(value.data) for value in outputs if value.data is not None]
        return outcome.error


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


stream = Stream()
