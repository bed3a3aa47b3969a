"""Preparing a convolution's weight once, for as long as it stays the same.

XLA wants a kernel with its axes in another order than torch's, and the chip wants it widened or rounded first. In
inference that is the same work on every call. Which weights are prepared apart follows from the graph alone, so
what is kept changes how often the work is done, and never a result.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npujax import graph as ir
from npujax.graph import Builder, Graph, Op, Type, primitive
from npujax.precision import Policy
from npujax.precision.passes import bare
from npujax.precision.policy import SATURATE
from npujax.runtime.tiers import SMALL

MAX_BYTES = 512 << 20
"""Of prepared weights, for one graph and for the process."""

_WEIGHT = 1


class Recipe(NamedTuple):
    source: int
    """Which input of the graph is the weight."""
    graph: Graph


class Hoisted(NamedTuple):
    graph: Graph
    """It takes the result of each recipe as a further input."""
    recipes: list[Recipe]


def _order(weight: Type) -> tuple[int, ...]:
    """A kernel of one tap is a matrix, which is multiplied as it lies."""
    is_matrix = weight.size == weight.shape[0] * weight.shape[1]
    return tuple(range(weight.ndim)) if is_matrix else (*range(2, weight.ndim), 1, 0)


def _recipe(op: Op, args: Sequence[int], inputs: int) -> Recipe | None:
    if op.name != "aten::convolution" or args[_WEIGHT] >= inputs or not isinstance(op.policy, Policy):
        return None
    weight, steps = op.operands[_WEIGHT], op.policy.operands[_WEIGHT]
    ready, order = bare(op).operands[_WEIGHT], _order(weight)
    idle = ready == weight and order == tuple(sorted(order)) and all(step == weight.dtype for step in steps)
    if idle or weight.size <= SMALL or SATURATE in steps:  # Saturating sets a flag, on each call.
        return None
    result = Type(tuple(weight.shape[axis] for axis in order), ready.dtype)
    prepare = primitive("transpose", [weight], result, order, policy=Policy((steps,), (ready.dtype,), False))
    return Recipe(args[_WEIGHT], Graph((weight,), ((prepare, (0,)),), (1,)))


def hoist(graph: Graph, device: Any) -> Hoisted | None:
    """None unless the weights outweigh the results. In training, where they change at each step, they do not."""
    if device.platform != "cpu" or not any(type_.ndim > 2 and type_.size > SMALL for type_ in graph.inputs):
        return None
    graph, given = ir.inline(graph), len(graph.inputs)
    places: dict[Recipe, Type] = {}
    for recipe in filter(None, (_recipe(op, args, given) for op, args in graph.nodes)):
        result = recipe.graph.types()[-1]
        if result.nbytes + sum(type_.nbytes for type_ in places.values()) <= MAX_BYTES:
            places[recipe] = result
    types = graph.types()
    if sum(type_.nbytes for type_ in places.values()) <= sum(types[x].nbytes for x in graph.outputs):
        return None
    numbers = {recipe: number for number, recipe in enumerate(places, given)}

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if (recipe := _recipe(op, args, given)) not in numbers:
            return builder.emit(op, args)
        assert isinstance(op.policy, Policy)
        operands, steps = list(op.operands), list(op.policy.operands)
        operands[_WEIGHT], steps[_WEIGHT] = bare(op).operands[_WEIGHT], ()
        back = tuple(
            np.argsort(_order(op.operands[_WEIGHT])).tolist()
        )  # The lowering's transpose cancels it.
        args[_WEIGHT] = builder.unary("transpose", numbers[recipe], operands[_WEIGHT], back)
        policy = op.policy._replace(operands=tuple(steps))
        return builder.emit(op.replace(operands=tuple(operands), policy=policy), args)

    return Hoisted(ir.rewrite(graph, rule, [*graph.inputs, *places.values()]), list(places))


class Shelf:
    """Prepared weights. Each goes when its source does, or when the shelf is full and it was used longest ago."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[int, Any], tuple[weakref.ref[Any], Any]] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in list(self._held.values()))

    def get(self, weight: Any, prepare: Callable[[Sequence[Any]], Any]) -> Any:
        key = id(weight), prepare
        if key in self._held:
            self._held.move_to_end(key)
            return self._held[key][1]
        (array,) = prepare([weight]).outputs
        self._held[key] = weakref.ref(weight, lambda _: self._held.pop(key, None)), array
        while self.nbytes > MAX_BYTES:
            self._held.popitem(last=False)
        return array


shelf = Shelf()
