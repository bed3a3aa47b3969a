"""Walking a traced JAX function one primitive at a time, for rewrites that lowerings need not know about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core

T = TypeVar("T")

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def equations(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """With calls opened up. Loops and branches stay shut."""
    for equation in closed.jaxpr.eqns:
        callee = _CALLS.get(equation.primitive.name)
        yield from equations(equation.params[callee]) if callee else [equation]


def evaluate(equation: Any, arrays: Sequence[Any]) -> list[Array]:
    if not any(core.jaxprs_in_params(equation.params)):
        results = equation.primitive.bind(*arrays, **equation.params)
        return results if equation.primitive.multiple_results else [results]
    # Only JAX's own evaluator knows how to bind the primitives that hold programs.
    variables = [core.Var(atom.aval) for atom in equation.invars]
    info = core.DebugInfo("op", equation.primitive.name, None, None)
    alone = core.Jaxpr([], variables, equation.outvars, [equation.replace(invars=variables)], debug_info=info)
    return jax.core.eval_jaxpr(alone, [], *arrays)


def interpret(
    closed: core.ClosedJaxpr,
    inputs: Sequence[T],
    step: Callable[[Any, list[T]], list[T]],
    constant: Callable[[Any], T],
) -> list[T]:
    """Call `step` on each of `equations`, with its operands."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, closed.consts), *inputs]))

    def read(variables: Sequence[Any]) -> list[T]:
        return [constant(v.val) if isinstance(v, core.Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        operands, callee = read(equation.invars), _CALLS.get(equation.primitive.name)
        results = (
            interpret(equation.params[callee], operands, step, constant)
            if callee
            else step(equation, operands)
        )
        known.update(zip(equation.outvars, results))
    return read(jaxpr.outvars)


def replacing(
    matches: Callable[[Any], Any],
    replacement: Callable[[Any, list[Array]], list[Array]],
    closed: core.ClosedJaxpr,
) -> Callable[..., Any] | None:
    """The function with some of `equations` replaced, or None if none matches."""
    if not any(map(matches, equations(closed))):
        return None

    def step(equation: Any, operands: list[Array]) -> list[Array]:
        return (replacement if matches(equation) else evaluate)(equation, operands)

    return lambda *inputs: interpret(closed, inputs, step, lambda x: x)
