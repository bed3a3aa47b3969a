"""Where the optimiser would fuse a product with a sum, and so skip a rounding that a result depends on."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from npujax.graph import Builder, Graph, Op, rewrite
from npujax.lowering.tracing import traced
from npujax.precision import is_float, is_half
from npujax.runtime import jaxprs

_MOVES = frozenset(("neg", "select_n", "convert_element_type", "broadcast_in_dim", "reshape"))
_PRODUCTS = frozenset(("mul", "div", "integer_pow", "square"))
_SUMS = frozenset(("add", "add_any", "sub"))
_STEADY = frozenset("abs cos erf exp expm1 floor log logistic max min pow rem round sign sin sqrt".split())  # noqa: SIM905
"""Functions that give the same fp32 bits whether or not their code is optimised."""


def _arithmetic(op: Op) -> Iterator[tuple[str, bool]]:
    """The op's floating-point primitives, and for each whether it takes a product."""
    if op.name == "rollback":  # It only selects, and has no lowering to trace.
        return
    products: set[Any] = set()
    for equation in jaxprs.equations(traced(op).jaxpr):
        name = equation.primitive.name
        if any(is_float(result.aval.dtype) for result in equation.outvars):
            of_a_product = any(not isinstance(x, core.Literal) and x in products for x in equation.invars)
            if name in _PRODUCTS or (name in _MOVES and of_a_product):
                products.update(equation.outvars)
            if name not in _MOVES:
                yield name, of_a_product


@functools.lru_cache(maxsize=1024)
def _fuses_inside(op: Op) -> bool:
    """Functions such as tanh fuse inside too. Of a half, only atan shows that alone: the tests try every value."""
    steps = list(_arithmetic(op))
    unsteady = {name for name, _ in steps} - _PRODUCTS - _SUMS - _STEADY
    if unsteady and (len(steps) > 1 or "atan" in unsteady):
        return True
    return any(name in _SUMS and of_a_product for name, of_a_product in steps)


@functools.lru_cache(maxsize=1024)
def _only_multiplies(op: Op) -> bool:
    names = {name for name, _ in _arithmetic(op)}
    return bool(names) and names <= _PRODUCTS


def depends_on_the_optimiser(graph: Graph) -> bool:
    """Whether, in unoptimised code, a seed might give other numbers or a pointwise op round to another half."""
    if any(op.is_random and _fuses_inside(op) for op, _ in graph.nodes):
        return True
    pointwise = {result: op for op, _, results in graph.numbered() if op.pointwise for result in results}
    rounded = (args[0] for op, args in graph.nodes if op.name == "convert" and is_half(op.results[0].dtype))
    return any(_fuses_inside(pointwise[value]) for value in rounded if value in pointwise)


def fence_products(graph: Graph) -> Graph:
    """Hide from the optimiser that an fp16 value is a product.

    On a processor with fp16 arithmetic, LLVM sees through the widening of `a * b` and of the `+ c` after it,
    and makes the two one instruction that rounds once.
    """

    def is_widened(builder: Builder, x: int) -> bool:
        op, _ = builder.producers.get(x, (None, ()))
        return op is not None and op.name == "convert" and op.operands[0].dtype == np.float16

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        results = builder.emit(op, args)
        if op.name == "convert" and op.results[0].dtype == np.float16 and args[0] in builder.producers:
            source, factors = builder.producers[args[0]]
            floats = [x for x in factors if is_float(builder.types[x].dtype)]
            if source.pointwise and all(is_widened(builder, x) for x in floats) and _only_multiplies(source):
                return [builder.unary("fence", results[0], op.results[0])]
        return results

    return rewrite(graph, rule) if any(type_.dtype == np.float16 for type_ in graph.types()) else graph
