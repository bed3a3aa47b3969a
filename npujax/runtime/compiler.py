"""From a recorded graph to StableHLO."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax import graph as ir
from npujax.formats import passes as layout
from npujax.graph import Graph
from npujax.lowering import registry
from npujax.lowering.checks import OVERFLOW, PASSED, Check, Flag
from npujax.lowering.tracing import traced, tracing
from npujax.precision import Precision, apply_policies
from npujax.runtime import xla
from npujax.runtime.fusing import fence_products
from npujax.runtime.quotients import round_quotients
from npujax.runtime.scatters import order_scatters
from npujax.runtime.summation import split_sums
from npujax.runtime.transposes import defer_transposes
from npujax.runtime.vectors import store_vectors

LAYOUT_PASSES = (layout.insert_packing, layout.cancel_packing, layout.keep_packed, layout.expand_packing)


def rewrites_for(platform: str) -> Sequence[Callable[..., Any]]:
    """The last rewrites of the jaxpr, which make up for the ways of one of XLA's back ends."""
    return {"cpu": [store_vectors], "gpu": [order_scatters, round_quotients]}.get(platform, [order_scatters])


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
        device = device or xla.device()
        types = self.graph.types()
        for x in self.graph.outputs:
            xla.check_dtype(types[x].dtype, device)
        placement = jax.sharding.make_single_device_sharding(device)
        inputs = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=placement) for t in self.graph.inputs]
        jit = functools.partial(jax.jit, donate_argnums=donated, keep_unused=True, out_shardings=placement)
        entries = (registry.find(op.name) for op, _ in self.graph.nodes)
        rewrites = [split_sums]
        if any(entry and entry.precision is Precision.CONV for entry in entries):
            rewrites.append(defer_transposes)
        rewrites += rewrites_for(device.platform)
        with tracing():
            program = jit(self.program).trace(*inputs)
            self.jaxprs = {"lowering": program.jaxpr}  # After each stage.
            for rewrite in rewrites:
                if (rewritten := rewrite(program.jaxpr)) is not None:
                    program = jit(rewritten).trace(*inputs)
                self.jaxprs[rewrite.__name__] = program.jaxpr
            self.stablehlo = program.lower()

    def program(self, *inputs: Array) -> list[Array]:
        values = list(inputs)
        flags: list[Flag] = []
        overflows: list[Flag] = []
        depends = [0] * len(values)

        @functools.cache
        def failed(checks: int) -> Array:
            """Whether any of a set of checks has."""
            members = (flag for number, flag in enumerate(flags) if checks >> number & 1)
            return lax.ne(functools.reduce(lax.max, members, jnp.int64(PASSED)), PASSED)

        for op, args in self.graph.nodes:
            if op.name == "rollback":
                old, new = args
                values.append(
                    lax.select(failed(depends[new]), values[old], values[new])
                    if depends[new]
                    else values[new]
                )
                depends.append(depends[old])
                continue
            function = traced(op)
            results, raised = function.apply(*[values[arg] for arg in args])
            if function.checks == (OVERFLOW,):
                overflows.append(raised.pop())
            own = ((1 << len(raised)) - 1) << len(flags)
            values += results
            depends += [functools.reduce(operator.or_, [depends[arg] for arg in args], own)] * len(results)
            flags += raised
            self.checks += [(op.name, check) for check in function.checks if check != OVERFLOW]
        self.depends = [depends[output] for output in self.graph.outputs]
        if overflows:
            flags.append(functools.reduce(lax.max, overflows))
            self.checks.append(("", OVERFLOW))
        report = [lax.concatenate([lax.reshape(flag, (1,)) for flag in flags], 0)] if flags else []
        return [values[output] for output in self.graph.outputs] + report
