"""From a recorded graph to an XLA executable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax import graph as ir
from npujax.formats import passes as layout
from npujax.graph import Graph
from npujax.lowering.checks import OVERFLOW, Check, Flag
from npujax.lowering.kernel import kernel, tracing
from npujax.precision import apply_policies
from npujax.runtime import xla
from npujax.runtime.metrics import counters
from npujax.runtime.transposes import deferring_transposes

SMALL = 1 << 17
"""A program whose arrays all have at most this many elements spends more time compiling than running."""
LONG = 256
"""Compiling this many nodes takes memory that is worth giving back."""

LAYOUT_PASSES = (layout.insert_packing, layout.cancel_packing, layout.keep_packed, layout.expand_packing)


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass."""
    graph = ir.prune(ir.inline(graph))
    yield "inline", graph
    has_layouts = any(type_.layout is not None for type_ in graph.types())
    passes: list[Callable[[Graph], Graph]] = [*(LAYOUT_PASSES if has_layouts else ()), apply_policies]
    for run in passes:
        graph = run(graph)
        yield run.__name__, graph


class Lowered:
    """A graph, past the passes, as a JAX function that returns its outputs and the flags of its checks.

    Tracing it also finds which checks each output depends on. A `guard` node, which the device puts on an
    in-place write, picks the old value if a check behind the new one fails, and so depends on none of them.
    """

    def __init__(self, graph: Graph, donated: Sequence[int] = (), device: Any = None) -> None:
        *_, (_, self.graph) = stages(graph)
        self.checks: list[tuple[str, Check]] = []
        self.depends: list[int] = []  # For each output, a bit for each check.
        placement = jax.sharding.SingleDeviceSharding(device or xla.device())
        inputs = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=placement) for t in self.graph.inputs]
        convolves = any(op.name.startswith("aten::convolution") for op, _ in self.graph.nodes)
        program = deferring_transposes(self.program) if convolves else self.program
        with tracing():
            jitted = jax.jit(program, donate_argnums=donated, keep_unused=True, out_shardings=placement)
            self.stablehlo = jitted.lower(*inputs)

    def program(self, *inputs: Array) -> tuple[list[Array], Array | None]:
        values = list(inputs)
        flags: list[Flag] = []
        overflows: list[Array] = []
        depends = [0] * len(values)
        failed = {0: jnp.bool_(False)}  # For a set of checks, whether any has.

        def union(a: int, b: int) -> int:
            if a | b not in failed:
                failed[a | b] = failed[a] | failed[b]
            return a | b

        for op, args in self.graph.nodes:
            if op.name == "guard":
                old, new = args
                values.append(jnp.where(failed[depends[new]], values[old], values[new]))
                depends.append(depends[old])
                continue
            compiled = kernel(op)
            results, raised = compiled.apply(*[values[arg] for arg in args])
            if compiled.checks == (OVERFLOW,):
                overflows.append(raised.pop()[0])
            own = {1 << number: flag for number, (flag, _) in enumerate(raised, len(flags))}
            failed |= own
            values += results
            depends += [functools.reduce(union, [*own, *(depends[arg] for arg in args)], 0)] * len(results)
            flags += raised
            self.checks += [(op.name, check) for check in compiled.checks if check != OVERFLOW]
        self.depends = [depends[output] for output in self.graph.outputs]
        if overflows:
            flags.append((functools.reduce(jnp.logical_or, overflows), jnp.int64(0)))
            self.checks.append(("", OVERFLOW))
        report = jnp.array([(flag.astype(jnp.int64), quoted) for flag, quoted in flags]) if flags else None
        return [values[output] for output in self.graph.outputs], report


class Outcome(NamedTuple):
    outputs: list[Any]
    """An array, or the error that spoils it."""
    error: Exception | None = None
    """The first error of the run."""
    overflowed: bool = False


class Program:
    def __init__(self, graph: Graph, donated: tuple[int, ...], device: Any) -> None:
        packed, self._arguments = ir.pack_scalars(graph)
        arrays = [i for i, type_ in enumerate(graph.inputs) if not type_.host]
        lowered = Lowered(packed, [position for position, i in enumerate(arrays) if i in donated], device)
        small = all(type_.size <= SMALL for type_ in lowered.graph.types())
        self._checks, self._depends = lowered.checks, lowered.depends
        with tracing():
            self._executable = lowered.stablehlo.compile(xla.compiler_options(small))
        counters.compiles += 1
        if len(graph.nodes) >= LONG:
            xla.release_compile_memory()
        if (use := self._executable.memory_analysis()) is not None:
            total = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
            xla.check_fits(f"a program of {len(graph.nodes)} ops", total - use.alias_size_in_bytes)

    def __call__(self, data: Sequence[Any]) -> Outcome:
        with jax.enable_x64(True):
            outputs, report = self._executable(*self._arguments(data))
        counters.executions += 1
        if report is None or not (report := np.asarray(report))[:, 0].any():
            return Outcome(outputs)
        errors = {
            i: check.error(f"{name.removesuffix('.default')}: {check.message.format(quoted)}")
            for i, ((name, check), (failed, quoted)) in enumerate(zip(self._checks, report))
            if failed and check != OVERFLOW
        }
        causes = ([error for i, error in errors.items() if checks >> i & 1] for checks in self._depends)
        return Outcome(
            [cause[0] if cause else output for output, cause in zip(outputs, causes)],
            next(iter(errors.values()), None),
            self._checks[-1][1] == OVERFLOW and bool(report[-1, 0]),
        )
