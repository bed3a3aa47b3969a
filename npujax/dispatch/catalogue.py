"""Every op with its route, read from the tables that dispatch itself uses."""

from __future__ import annotations

from typing import NamedTuple

from torch._ops import OpOverload

from npujax.backend import bootstrap, private, schema
from npujax.config import chips, settings
from npujax.dispatch import routes

_GENERIC = (private.Key.CompositeExplicitAutograd, private.Key.CompositeExplicitAutogradNonFunctional)


class Row(NamedTuple):
    name: str
    route: str
    note: str


def _is_generic(op: OpOverload) -> bool:
    return schema.is_implicit(op) or any(private.has_kernel(op, key) for key in _GENERIC)


def route_of(op: OpOverload) -> str:
    target = op if op in routes.routed_ops() else schema.functional_of(op) or op
    if target in routes.lowered_ops():
        return "lowered"
    if (
        target in routes.routed_ops()
        or private.has_kernel(op, private.Key.PrivateUse1)
        or schema.is_implicit(op)
    ):
        return "decomposed"
    # torch's generic kernel is made of other ops, unless all it does is call another form of this one.
    if all(map(_is_generic, (op, target, *schema.variants(target)))):
        return "decomposed"
    on_cpu = any(private.has_kernel(form, private.Key.CPU) for form in (op, target, *schema.variants(target)))
    return "fallback" if on_cpu else "refused"


def _note(op: OpOverload, route: str) -> str:
    if route == "refused":
        return "it is for another device, or for sparse, quantised or nested tensors"
    chip = settings.current().chip
    refused = [r.what for r in chips.REFUSALS if op._opname in r.ops and chip.family in r.families]
    return f"{chip.name} refuses {' and '.join(refused)}" if refused else ""


def catalogue() -> list[Row]:
    bootstrap.load()
    packets = {name.partition(".")[0] for name in private.op_names() if name.startswith(("aten::", "npu::"))}
    ops = [op for packet in sorted(packets) for op in schema.packet(*packet.split("::"))]
    return [Row(op.name(), route := route_of(op), _note(op, route)) for op in ops]
