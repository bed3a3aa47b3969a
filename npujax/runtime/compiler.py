"""From a recorded graph to StableHLO."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from npujax import graph as ir
from npujax.formats import passes as layout
from npujax.graph import Graph
from npujax.lowering import registry
from npujax.lowering.checks import OVERFLOW, Check, Flag
from npujax.lowering.tracing import traced, tracing
from npujax.precision import Precision, apply_policies
from npujax.runtime import xla
from npujax.runtime.fusing import fence_products
from npujax.runtime.summation import split_sums
from npujax.runtime.transposes import defer_transposes

LAYOUT_PASSES = (layout.insert_packing, layout.cancel_packing, layout.keep_packed, layout.expand_packing)


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass."""
    graph = ir.inline(graph)
    yield "inline", graph
    layouts = LAYOUT_PASSES if any(type_.layout is not None for type_ in graph.types()) else ()
    passes: list[Callable[[Graph], Graph]] = [
        ir.prune,
        *layouts,
        apply_policies,
        fence_products,
        ir.pack_scalars,
    ]
    for run in passes:
        graph = run(graph)
        yield run.__name__, graph


class Lowered:
    """A graph, past the passes, as a JAX function that returns its outputs and then the flags of its checks.

    Tracing it also finds which checks each output depends on. A `rollback` node, which the device puts on an
    in-place write, picks the old value if a check behind the new one fails, and so depends on none of them.
    """

    def __init__(self, graph: Graph, donated: Sequence[int] = (), device: Any = None) -> None:
        *_, (_, self.graph) = stages(graph)
        self.checks: list[tuple[str, Check]] = []
        self.depends: list[int] = []  # For each output, a bit for each check.
        placement = jax.sharding.SingleDeviceSharding(device or xla.device())
        inputs = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=placement) for t in self.graph.inputs]
        jit = functools.partial(jax.jit, donate_argnums=donated, keep_unused=True, out_shardings=placement)
        entries = (registry.find(op.name) for op, _ in self.graph.nodes)
        convolves = any(entry and entry.precision is Precision.CONV for entry in entries)
        with tracing():
            program = jit(self.program).trace(*inputs)
            self.jaxprs = {"lowering": program.jaxpr}  # After each stage.
            for rewrite in (split_sums, defer_transposes) if convolves else (split_sums,):
                if (rewritten := rewrite(program.jaxpr)) is not None:
                    program = jit(rewritten).trace(*inputs)
                self.jaxprs[rewrite.__name__] = program.jaxpr
            self.stablehlo = program.lower()

    def program(self, *inputs: Array) -> list[Array]:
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
            if op.name == "rollback":
                old, new = args
                values.append(jnp.where(failed[depends[new]], values[old], values[new]))
                depends.append(depends[old])
                continue
            function = traced(op)
            results, raised = function.apply(*[values[arg] for arg in args])
            if function.checks == (OVERFLOW,):
                overflows.append(raised.pop()[0])
            own = {1 << number: flag for number, (flag, _) in enumerate(raised, len(flags))}
            failed |= own
            values += results
            depends += [functools.reduce(union, [*own, *(depends[arg] for arg in args)], 0)] * len(results)
            flags += raised
            self.checks += [(op.name, check) for check in function.checks if check != OVERFLOW]
        self.depends = [depends[output] for output in self.graph.outputs]
        if overflows:
            flags.append((functools.reduce(jnp.logical_or, overflows), jnp.int64(0)))
            self.checks.append(("", OVERFLOW))
        report = [jnp.array([(flag.astype(jnp.int64), quoted) for flag, quoted in flags])] if flags else []
        return [values[output] for output in self.graph.outputs] + report
