"""Defining an op gives it a route, and gives torch its kernels and those of its in-place and `out=` forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npujax.backend import schema
from npujax.dispatch import custom, kernels, routes
from npujax.lowering import registry
from npujax.lowering.registry import Definition, F


def _define(name: str, definition: Definition) -> None:
    if definition.schema:
        return custom.define(definition)
    for op in schema.overloads(name) if "::" in name else ():  # Neither the IR's ops nor private ones.
        routes.enter(op, definition)
        if isinstance(definition, routes.Composite) and schema.is_implicit(op):
            kernels.serve_above_autograd(op, definition.fn)
            continue
        forms = [schema.named(registry.qualified(form)) for form in definition.forms]
        routes.FORMS.update(dict.fromkeys(forms, op))
        for each in (op, *forms, *(form for form in schema.variants(op) if not schema.is_implicit(form))):
            kernels.serve(each)


def _decorator(kind: type[Definition], names: tuple[str, ...], options: dict[str, Any]) -> Callable[[F], F]:
    def decorate(fn: F) -> F:
        for name in names or [""]:
            _define(registry.qualified(name), kind.of(fn, **options))
        return fn

    return decorate


def composite(*names: str, **options: Any) -> Callable[[F], F]:
    """Define these ops, or a new one, by other ops. The options are the fields of `routes.Composite`."""
    return _decorator(routes.Composite, names, options)


def host(*names: str, **options: Any) -> Callable[[F], F]:
    """Define ops that need the host. The options are the fields of `routes.Host`."""
    return _decorator(routes.Host, names, options)


def lowerings() -> None:
    """Define the ops that have a lowering, and from now on each that gets one."""
    for name, entry in list(registry.LOWERINGS.items()):
        _define(name, entry)
    registry.listeners.append(_define)
