"""Keeping activations channels-last from one convolution to the next.

Convolutions and pools transpose their operands in and their results out. XLA cancels two transposes that
touch, but not across the norm and the activation that lie between. This interpreter puts each transpose off
for as long as the ops that follow do not care about the order of axes, so that the two meet.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend import core

from npujax.runtime import jaxprs

_ELEMENTWISE = frozenset(
    "abs add add_any and bitcast_convert_type clamp convert_element_type div eq erf exp expm1 ge gt integer_pow "  # noqa: SIM905
    "is_finite le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n shift_left "
    "shift_right_logical sign sqrt square stop_gradient sub tanh".split()
)
_REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and"))


class _Deferred:
    """`array.transpose(order)`, not yet done."""

    def __init__(self, array: Any, order: Sequence[int] | None = None) -> None:
        self.array = array
        self.order = tuple(range(np.ndim(array)) if order is None else order)
        self.is_plain = self.order == tuple(sorted(self.order))

    def transposed(self, order: Sequence[int]) -> _Deferred:
        return _Deferred(self.array, [self.order[axis] for axis in order])

    @functools.cached_property
    def done(self) -> Array:
        return self.array if self.is_plain else lax.transpose(self.array, self.order)


def _step(equation: Any, operands: list[_Deferred]) -> list[_Deferred]:
    name, params, primitive = equation.primitive.name, equation.params, equation.primitive
    if name == "transpose":
        return [operands[0].transposed(params["permutation"])]
    if name == "optimization_barrier":
        arrays = lax.optimization_barrier([x.array for x in operands])
        return [_Deferred(array, x.order) for array, x in zip(arrays, operands)]
    order = next((x.order for x in operands if not x.is_plain), None)
    if order is not None:
        if name in _REDUCTIONS:
            axes = tuple(sorted(order[axis] for axis in params["axes"]))
            reduced = primitive.bind(operands[0].array, **params | {"axes": axes})
            left = [source for axis, source in enumerate(order) if axis not in params["axes"]]
            return [_Deferred(reduced, np.argsort(np.argsort(left)).tolist())]
        ranks = {var.aval.ndim for var in (*equation.invars, *equation.outvars)}
        if name == "concatenate" or (name in _ELEMENTWISE and ranks <= {0, len(order)}):
            back = np.argsort(order).tolist()
            arrays = [(x.transposed(back) if x.order else x).done for x in operands]
            moved = {"dimension": order[params["dimension"]]} if name == "concatenate" else {}
            return [_Deferred(primitive.bind(*arrays, **params | moved), order)]
    return list(map(_Deferred, jaxprs.evaluate(equation, [x.done for x in operands])))


def defer_transposes(closed: core.ClosedJaxpr) -> Callable[..., Any]:
    return lambda *inputs: [
        x.done for x in jaxprs.interpret(closed, [*map(_Deferred, inputs)], _step, _Deferred)
    ]
