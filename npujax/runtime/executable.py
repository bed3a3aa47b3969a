"""One XLA executable: loading it from the cache or building it, and calling it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from npujax import graph as ir
from npujax.config.notices import at_a_terminal
from npujax.graph import Graph
from npujax.lowering.checks import OVERFLOW, PASSED
from npujax.lowering.registry import public_name
from npujax.lowering.tracing import collector_paused, tracing
from npujax.runtime import cache, heap, heirs, tiers, xla
from npujax.runtime.compiler import Lowered
from npujax.runtime.executor import Outcome
from npujax.runtime.metrics import counters

T = TypeVar("T")

LONG = 256
"""Compiling this many nodes takes memory that is worth giving back."""
MAX_THREADS = 8
PATIENCE = 3.0
"""The seconds after which someone at a terminal is told what they are waiting for."""


class Program:
    """It can be called once `build` has seen it."""

    def __init__(self, graph: Graph, donated: tuple[int, ...], device: Any) -> None:
        self._device = device
        self._places: list[int] | None = None
        if donated:
            order = heirs.output_order(graph, donated)
            graph = graph._replace(outputs=tuple(graph.outputs[i] for i in order))
            self._places = np.argsort(order).tolist()
        self.graph = graph
        self._arguments = ir.packed_arguments(graph.inputs)
        arrays = [i for i, type_ in enumerate(graph.inputs) if not type_.host]
        self._donated = [position for position, i in enumerate(arrays) if i in donated]
        self.executable: Any = None
        self._declined: str | None = None

    def entry(self) -> cache.Entry:
        graph = self.graph
        wiring = graph.inputs, [args for _, args in graph.nodes], graph.outputs
        return cache.Entry((op for op, _ in graph.nodes), wiring, self._donated, cache.target(self._device))

    def _accept(self, executable: Any, nbytes: int) -> None:
        xla.check_fits(f"a program of {len(self.graph.nodes)} ops", nbytes)
        self.executable = executable

    def load(self, entry: cache.Entry) -> bool:
        def restore(stored: Any) -> tuple[Any, int]:
            (code, takes, gives), nbytes, self._checks, self._depends = stored
            with tracing():
                if b"lapack_" in code or b"hybrid_" in code:  # As the calls are named on a CPU and on a GPU.
                    xla.bind_lapack(self._device)
                return deserialize_and_load(code, takes, gives, self._device.client, [self._device]), nbytes

        if (found := entry.load(restore)) is not None:
            self._accept(*found)
        return found is not None

    @contextlib.contextmanager
    def _asking_once(self) -> Iterator[None]:
        """What the platform cannot do is a `NotImplementedError`, now and whenever the program is wanted again."""
        if self._declined is not None:
            raise NotImplementedError(self._declined)
        try:
            yield
        except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            self._declined = str(error)
            raise NotImplementedError(self._declined) from error

    def lower(self, entry: cache.Entry) -> Callable[[], None]:
        """Do the part of a compile that is Python, and return the rest, which any thread can do."""
        with self._asking_once():
            lowered = Lowered(self.graph, self._donated, self._device)
        options = xla.options_for(tiers.tier_of(lowered.graph), lowered.stablehlo, self._device)
        self._checks, self._depends = lowered.checks, lowered.depends

        def finish() -> None:
            with self._asking_once(), tracing():
                executable = lowered.stablehlo.compile(options)
            nbytes = xla.bytes_needed(executable)
            entry.save(lambda: (serialize(executable), nbytes, self._checks, self._depends))
            self._accept(executable, nbytes)

        return finish

    def __call__(self, data: Sequence[Any]) -> Outcome:
        outcome = self._execute(data)
        if self._places is None:
            return outcome
        return outcome._replace(outputs=[outcome.outputs[i] for i in self._places])

    def _execute(self, data: Sequence[Any]) -> Outcome:
        with jax.enable_x64(True):
            outputs = self.executable(*self._arguments(data))
        counters.executions += 1
        if not self._checks or ((report := np.asarray(outputs.pop())) == PASSED).all():
            return Outcome(outputs)
        errors = {
            i: check.error(f"{public_name(name)}: {check.message.format(quoted)}")
            for i, ((name, check), quoted) in enumerate(zip(self._checks, report))
            if quoted != PASSED and check != OVERFLOW
        }
        causes = ([error for i, error in errors.items() if checks >> i & 1] for checks in self._depends)
        return Outcome(
            [cause[0] if cause else output for output, cause in zip(outputs, causes)],
            next(iter(errors.values()), None),
            self._checks[-1][1] == OVERFLOW and bool(report[-1] != PASSED),
        )


@functools.cache
def _explain_the_wait() -> None:
    print(
        "npujax: XLA is compiling a large graph. Later calls with the same shapes will not wait.",
        file=sys.stderr,
    )


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    alarm = threading.Timer(PATIENCE, _explain_the_wait)
    if at_a_terminal() and threading.main_thread().is_alive():
        alarm.start()
    try:
        yield
    finally:
        alarm.cancel()


def _overlapped(jobs: Iterator[Callable[[], T]], count: int) -> list[T]:
    """Run jobs on other threads while this one prepares the next. XLA works without the interpreter's lock."""
    # Once the main thread has ended, as it has in an `atexit` function, a pool takes no more work.
    if count < 2 or not threading.main_thread().is_alive():
        return [job() for job in jobs]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS), "npujax-compile") as pool:
        return [started.result() for started in [pool.submit(job) for job in jobs]]


def build(programs: Iterable[Program]) -> None:
    """The longest come first, since nothing overlaps with the last."""
    wanted = [program for program in dict.fromkeys(programs) if program.executable is None]
    entries = [(program, program.entry()) for program in sorted(wanted, key=lambda p: -len(p.graph.nodes))]
    loaded = _overlapped((functools.partial(Program.load, *pair) for pair in entries), len(entries))
    counters.cache_hits += sum(loaded)
    if missing := [pair for pair, found in zip(entries, loaded) if not found]:
        is_long = sum(len(program.graph.nodes) for program, _ in missing) >= LONG
        if is_long:
            heap.release_free_memory()
        with _watched(), collector_paused():
            _overlapped((program.lower(entry) for program, entry in missing), len(missing))
        counters.compiles += len(missing)
        if is_long:
            heap.release_free_memory()
