"""Each op's one route: lowered, decomposed, or a counted CPU fallback.

The modules of `npujax.device.ops` fill the two tables here; `npujax.lowering` has the third.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch._ops import OpOverload

from npujax.backend import private, schema
from npujax.lowering.registry import LOWERINGS, Lowering, qualified

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Decomposition:
    fn: Callable[..., Any]
    widen: bool


DECOMPOSITIONS: dict[OpOverload, Decomposition] = {}
HANDLERS: dict[OpOverload, Callable[..., Any]] = {}


def _overloads(name: str, *, differentiable: bool = True) -> list[OpOverload]:
    found = schema.overloads(qualified(name))
    if differentiable and any(map(schema.is_implicit, found)):
        raise ValueError(f"torch splits {name} above autograd, so a kernel for it would lose its gradient")
    return found


def _enter(table: dict[OpOverload, Any], op: OpOverload, entry: Any) -> None:
    if op in table or (table is DECOMPOSITIONS and op in lowered_ops()):
        raise ValueError(f"{op.name()} already has a route")
    table[op] = entry


@functools.cache
def lowered_ops() -> dict[OpOverload, Lowering]:
    table: dict[OpOverload, Lowering] = {}
    for name, entry in LOWERINGS.items():
        for op in _overloads(name) if "::" in name else ():
            _enter(table, op, entry)
    return table


def decomposition(*names: str, widen: bool = True) -> Callable[[F], F]:
    """Define functional ops by other torch ops. The function is traced once per signature.

    With `widen`, it gets fp16 and bf16 tensors as fp32, so that the op rounds once, at its results. As in any
    kernel, trailing arguments that have their default values are left out.
    """

    def decorate(fn: F) -> F:
        for op in (op for name in names for op in _overloads(name)):
            _enter(DECOMPOSITIONS, op, Decomposition(fn, widen))
        return fn

    return decorate


def borrow(*names: str, widen: bool = True) -> None:
    """Use torch's own decompositions for these ops, as far as this release of torch has them."""
    for op in (op for name in names for op in _overloads(name)):
        if (fn := private.torch_decomposition(op)) is not None:
            _enter(DECOMPOSITIONS, op, Decomposition(fn, widen))


def handler(*names: str, differentiable: bool = True) -> Callable[[F], F]:
    """Run this function on every call, with the op as its first argument and the real tensors behind it.

    For what a trace cannot hold: changing metadata, reading a value to learn a size, mutating several
    arguments, or adapting arguments before `dispatch.run` sends the op on to its lowering or decomposition.
    An op that torch would split above autograd may have one only if it is not `differentiable`.
    """

    def decorate(fn: F) -> F:
        for op in (op for name in names for op in _overloads(name, differentiable=differentiable)):
            _enter(HANDLERS, op, fn)
        return fn

    return decorate


@functools.cache
def routed_ops() -> set[OpOverload]:
    return {*lowered_ops(), *DECOMPOSITIONS, *HANDLERS}
