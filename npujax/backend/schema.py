"""What the dispatcher's schemas say: an op's overloads, and which functional op each mutating one mirrors."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from npujax.backend import private
from npujax.backend.private import OpOverload

TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def packet(namespace: str, name: str) -> list[OpOverload]:
    group = getattr(getattr(torch.ops, namespace), name, None)
    found = [] if group is None else [getattr(group, overload) for overload in group.overloads()]
    return [op for op in found if private.is_dispatched(op)]


def named(name: str) -> OpOverload:
    """The overload `aten::add.Tensor`, or the default one of `aten::mm`."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def is_implicit(op: OpOverload) -> bool:
    """torch splits such an op above autograd. A device kernel for it would silently lose its gradient."""
    implicit = private.has_kernel(op, private.Key.CompositeImplicitAutograd)
    return implicit and not private.has_kernel(op, private.Key.CPU)  # As the CPU does, so may we.


def overloads(name: str) -> list[OpOverload]:
    """`aten::add.Tensor` is that overload, and `aten::add` each one without `out=` that reaches a device."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    found = packet(namespace, base)
    if overload:
        return [op for op in found if op._overloadname == overload]
    return [op for op in found if not out_names(op) and not is_implicit(op)]


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _spellings(op: OpOverload) -> tuple[str, str, str]:
    """The op's namespace, its name as a functional op, and its name as an in-place one."""
    name = op._opname
    if dunder := re.fullmatch(r"__i?(and|or|xor|lshift|rshift)__", name):
        return op.namespace, f"__{dunder[1]}__", f"__i{dunder[1]}__"
    base = name.removesuffix("_").removesuffix("_functional")
    return op.namespace, base, f"{base}_"


def _inputs(op: OpOverload, ignoring: tuple[str, ...]) -> list[str]:
    arguments = op._schema.arguments
    return [str(a.type) for a in arguments if not a.is_out and not (a.kwarg_only and a.name in ignoring)]


@functools.cache
def functional_of(op: OpOverload) -> OpOverload | None:
    """The op whose results an in-place or `out=` op writes, if there is one."""
    namespace, base, in_place = _spellings(op)
    if not op._schema.is_mutable or not (out_names(op) or op._opname == in_place):
        return None
    count = len(out_names(op)) or 1
    family = packet(namespace, base) + packet(namespace, f"{base}_functional")
    candidates = [f for f in family if not f._schema.is_mutable and len(f._schema.returns) == count]
    for ignoring in ((), TENSOR_OPTIONS):
        for candidate in candidates:
            if _inputs(candidate, ignoring) == _inputs(op, ignoring):
                return candidate
    return None


def variants(op: OpOverload) -> list[OpOverload]:
    """The in-place and `out=` forms of a functional op."""
    namespace, base, in_place = _spellings(op)
    return [
        other for other in packet(namespace, base) + packet(namespace, in_place) if functional_of(other) is op
    ]


def names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written(op: OpOverload) -> list[str]:
    """The parameters that the schema says the op writes to."""
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


@functools.cache
def positional(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if not a.kwarg_only)


@functools.cache
def _blank(op: OpOverload) -> dict[str, Any]:
    return dict.fromkeys(names(op)) | defaults(op)


def bind(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name and in order, with those that the dispatcher left out filled in."""
    return {**_blank(op), **dict(zip(positional(op), args)), **kwargs}


def call(op: OpOverload, arguments: dict[str, Any]) -> Any:
    first, rest = positional(op), names(op)[len(positional(op)) :]
    return op(*[arguments[name] for name in first], **{name: arguments[name] for name in rest})


def nest(op: OpOverload, flat: Sequence[Any]) -> Any:
    """Results as the schema has them. If it has several lists, they are equally long."""
    is_list, rest = [isinstance(r.type, torch.ListType) for r in op._schema.returns], iter(flat)
    length = sum(is_list) and (len(flat) - is_list.count(False)) // sum(is_list)
    nested = [[next(rest) for _ in range(length)] if many else next(rest) for many in is_list]
    return nested[0] if len(nested) == 1 else tuple(nested)


def defaults(op: OpOverload) -> dict[str, Any]:
    return {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}
