"""How hard the compiler works on a program. That follows from the graph alone, and never from what ran before."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from jax.extend import core

from npujax.graph import Graph, Op
from npujax.lowering.tracing import traced
from npujax.precision import is_float, is_half
from npujax.runtime import jaxprs

LIGHT = 1 << 12
"""With at most this many elements for each op, it takes hundreds of runs to earn back optimised code."""
SMALL = 1 << 17
"""A program whose arrays all have at most this many elements spends more time compiling than running."""


class Tier(enum.IntEnum):
    UNOPTIMISED = 0
    QUICK = 1
    FULL = 2


_MOVES = frozenset(("neg", "select_n", "convert_element_type", "broadcast_in_dim", "reshape"))
_PRODUCTS = frozenset(("mul", "div", "integer_pow", "square"))
_SUMS = frozenset(("add", "add_any", "sub"))
_STEADY = frozenset("abs cos erf exp expm1 floor log logistic max min pow rem round sign sin sqrt".split())  # noqa: SIM905
"""Functions that give the same fp32 bits in every tier."""


def is_light(graph: Graph) -> bool:
    work = sum(max([type_.size for type_ in op.operands + op.results], default=0) for op, _ in graph.nodes)
    return work <= LIGHT * len(graph.nodes)


def _rounded_to_half(graph: Graph) -> Iterator[Op]:
    pointwise = {result: op for op, _, results in graph.numbered() if op.pointwise for result in results}
    for op, args in graph.nodes:
        if op.name == "convert" and is_half(op.results[0].dtype) and args[0] in pointwise:
            yield pointwise[args[0]]


def _depends_on_the_optimiser(op: Op) -> bool:
    """Optimised code fuses a product with the sum that follows, also inside functions such as tanh.

    That changes the last bit in fp32, and now and then the half that it is rounded to. A lone function of a half
    is safe: the tests try every value.
    """
    products, names = set(), []
    for equation in jaxprs.equations(traced(op).jaxpr):
        name = equation.primitive.name
        if not any(is_float(result.aval.dtype) for result in equation.outvars):
            continue
        of_a_product = any(not isinstance(x, core.Literal) and x in products for x in equation.invars)
        if name in _SUMS and of_a_product:
            return True
        if name in _PRODUCTS or (name in _MOVES and of_a_product):
            products.update(equation.outvars)
        names += [name] * (name not in _MOVES)
    return len(names) > 1 and not set(names) <= _PRODUCTS | _SUMS | _STEADY


def tier_of(graph: Graph) -> Tier:
    """For a graph that is past the passes."""
    if is_light(graph) and not any(map(_depends_on_the_optimiser, set(_rounded_to_half(graph)))):
        return Tier.UNOPTIMISED
    return Tier.QUICK if all(type_.size <= SMALL for type_ in graph.types()) else Tier.FULL
