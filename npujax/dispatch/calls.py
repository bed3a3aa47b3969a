"""Recording a functional op: find the plan for its signature, add a node, hand back the results."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any

from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from npujax.config import settings
from npujax.dispatch.fallback import run_on_cpu
from npujax.dispatch.plan import Call, Plan, Result, decomposed, make_plan
from npujax.dispatch.signature import operator, split
from npujax.graph import Value
from npujax.lowering.registry import Unsupported
from npujax.runtime.stream import ValueNeeded, stream
from npujax.tensor.storage import wrap, write

MAX_PLANS = 16384


class _Direct(enum.Enum):
    DIRECT = enum.auto()  # The decomposition reads values, so it runs anew on each call.


_plans: dict[Hashable, Plan | _Direct | str] = {}
"""A string is a lowering's reason for leaving that signature to the CPU."""


def _plan(call: Call) -> Plan | _Direct | str:
    try:
        return make_plan(call)
    except ValueNeeded:
        return _Direct.DIRECT
    except Unsupported as reason:
        return str(reason)


def _structured(values: list[Value], slots: Any, structure: pytree.TreeSpec | None) -> Any:
    if structure is None:
        return Result(values[0], *slots[0])
    return pytree.tree_unflatten(
        [slot and Result(value, *slot) for value, slot in zip(values, slots)], structure
    )


def evaluate(op: OpOverload | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's results, each a `Result` or a tensor."""
    known = operator(op)
    if known is None:
        return run_on_cpu(op, args, kwargs)  # type: ignore[arg-type]
    current = settings.current()
    signature, operands = split(known, args, kwargs)
    key = (known, current, *signature)
    plan = _plans.get(key)
    if type(plan) is not Plan:
        call = Call(known, args, kwargs, [value.type for value in operands], current)
        if plan is None:
            plan = _plans[key] = _plan(call)
            if len(_plans) > MAX_PLANS:
                del _plans[next(iter(_plans))]
        if isinstance(plan, str):
            return run_on_cpu(op, args, kwargs, plan)  # type: ignore[arg-type]
        if plan is _Direct.DIRECT:
            slots, structure = call.slots(call.infer())
            return _structured(
                decomposed(call, slots, lambda x: x.to(f"npu:{stream.index}")), slots, structure
            )
    values = plan.record(operands, kwargs.get("generator"))
    if plan.mutates:
        given = {**dict(zip(known.positional, args)), **kwargs}
        for name, value in zip(plan.mutates, values[len(plan.slots) :]):
            if given.get(name) is not None:
                write(given[name], value)
    return _structured(values, plan.slots, plan.structure)


def as_tensors(results: Any) -> Any:
    kind = type(results)
    if kind is Result:
        return wrap(*results)
    return kind(map(as_tensors, results)) if kind in (tuple, list) else results


def run(op: OpOverload | str, *args: Any, **kwargs: Any) -> Any:
    """For handlers: call an op's lowering or decomposition, or a lowering named `npujax::...`."""
    return as_tensors(evaluate(op, args, kwargs))
