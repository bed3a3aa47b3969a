"""Each op's one route: a lowering, a composite or a host op. An op with none is a counted CPU fallback."""

from __future__ import annotations

from dataclasses import dataclass

from npujax.backend import schema
from npujax.backend.private import OpOverload
from npujax.lowering.registry import Definition


@dataclass(frozen=True, eq=False)
class Composite(Definition):
    """An op as a Python function of other ops, which runs on every call. Each of them rounds for itself.

    For an op of torch's, the function gets the op and then its arguments, less those at the end that have their
    defaults. If torch would split the op above autograd, the function runs there, and so has to be made of ops
    with derivatives. It may then return NotImplemented, to leave the call to torch's pieces and their errors.
    """


@dataclass(frozen=True, eq=False)
class Host(Definition):
    """An op that needs the host: it works on storages, or reads a value to learn a size.

    It is called as a composite is, but always below autograd. Its values still come from XLA.
    """

    across_devices: bool = False
    draws: bool = False
    """It takes numbers from the generator, so two calls are not alike."""
    refuses: bool = False
    """All that it does is say why the device lacks the op."""


ROUTES: dict[OpOverload, Definition] = {}
FORMS: dict[OpOverload, OpOverload] = {}
"""The mutating ops that definitions list as their `forms`, each with the op whose results it writes."""


def enter(op: OpOverload, definition: Definition) -> None:
    if op in ROUTES or op in FORMS:
        raise ValueError(f"{op.name()} already has a route")
    if schema.is_implicit(op) and not (isinstance(definition, Composite) or definition.keeps_gradient):
        raise ValueError(
            f"torch splits {op.name()} above autograd, so a kernel for it would lose its gradient"
        )
    ROUTES[op] = definition


def functional_of(op: OpOverload) -> OpOverload | None:
    return FORMS.get(op) or schema.functional_of(op)
