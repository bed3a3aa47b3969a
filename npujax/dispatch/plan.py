"""What is worked out once per signature: the checks, the result types and formats, the policy, the op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from npujax import precision
from npujax.backend import private
from npujax.checks import refusals
from npujax.compile.capture import Captured, capture
from npujax.config.settings import Change, Settings
from npujax.dispatch import infer, routes
from npujax.dispatch.signature import NUMBERS, Operator, Use
from npujax.formats import rules
from npujax.formats.ids import Format, layout_of
from npujax.graph import Op, Ref, Type, Value, scalar
from npujax.lowering.kernel import kernel, traced_results
from npujax.lowering.registry import Lowering
from npujax.precision import Policy, Precision
from npujax.precision.cube import cube_steps
from npujax.runtime import xla
from npujax.tensor import formats
from npujax.tensor.dtypes import TORCH, to_numpy
from npujax.tensor.geometry import Geometry, contiguous, geometry_of, memory_order
from npujax.tensor.storage import read, saturated, type_of, with_dtype, with_layout, wrap

Slot = tuple[Geometry, Format]
_ABSENT = Type((0,), np.dtype(np.float32))
_HALVES = (torch.float16, torch.bfloat16)


class Result(NamedTuple):
    """A result that is not a tensor yet, and need not become one if it is only written somewhere."""

    value: Value
    geometry: Geometry
    format: Format


@dataclass(frozen=True)
class Plan:
    captured: Captured
    slots: Sequence[Slot | None]
    """One for each result of the torch op. None where it is undefined."""
    structure: pytree.TreeSpec | None
    """How the results nest. None for a single tensor."""
    mutates: Sequence[str] = ()
    """The parameters that the op's further results are written to."""
    filler: tuple[int, torch.dtype] | None = None
    """The operand that is a number to be stored as it is, and the dtype that it has to fit."""

    def record(self, operands: list[Value], generator: torch.Generator | None) -> list[Value]:
        if self.filler is not None:
            _check_range(self.captured.op.name, operands[self.filler[0]].data, self.filler[1])
        return self.captured.record(operands, generator)


def _check_range(op: str, number: Any, dtype: torch.dtype) -> None:
    if dtype is torch.bool or dtype.is_complex or number is None:
        return
    if dtype.is_floating_point:
        fits = not torch.finfo(dtype).max < abs(number.real) < np.inf
    else:  # torch lets negative integers wrap into unsigned types.
        info = torch.iinfo(dtype)
        fits = (-info.max if not info.min and type(number) is int else info.min) <= number.real <= info.max
    if number.imag or not fits:
        raise RuntimeError(f"{op}: value cannot be converted to type {dtype} without overflow: {number}")


@dataclass
class Call:
    """A call whose signature is new."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: list[Type]
    settings: Settings

    @property
    def given(self) -> dict[str, Any]:
        return {**dict(zip(self.operator.positional, self.args)), **self.kwargs}

    def tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves(list(self.given.values())) if isinstance(x, Tensor)]

    def infer(self) -> Any:
        assert self.operator.overload is not None
        results = infer.results(self.operator.overload, self.args, self.kwargs)
        mask = self.given.get("output_mask") or self.given.get("grad_input_mask")
        return results if mask is None else tuple(r if wanted else None for r, wanted in zip(results, mask))

    def slot(self, geometry: Geometry) -> Slot:
        if memory_order(geometry) is None:
            geometry = contiguous(*geometry[:2])
        operands = [formats.operand(x) for x in self.tensors() if not x.is_cpu]
        known = self.operator
        format_ = rules.output_format(
            known.base, type_of(geometry), operands, self.settings, pointwise=known.pointwise
        )
        xla.check_fits(
            f"the result of {self.operator.name}, of size {list(geometry[1])},", type_of(geometry).nbytes
        )
        return geometry, format_

    def slots(self, geometries: Any) -> tuple[list[Slot | None], pytree.TreeSpec | None]:
        """From torch's results, or from a lowering's `Type`s."""
        leaves, structure = pytree.tree_flatten(geometries, lambda x: isinstance(x, Type))
        slots = [
            x
            if x is None
            else self.slot(contiguous(TORCH[x.dtype], x.shape) if isinstance(x, Type) else geometry_of(x))
            for x in leaves
        ]
        return slots, None if structure.is_leaf() else structure


def _types(slots: Sequence[Slot | None]) -> tuple[Type, ...]:
    return tuple(_ABSENT if slot is None else type_of(*slot) for slot in slots)


def _templates(call: Call) -> tuple[dict[str, Any], list[str]]:
    """The arguments as the lowering takes them, with a `Ref` for each operand, and each operand's name."""
    names: list[str] = []

    def template(name: str, x: Any, use: Use) -> Any:
        if isinstance(x, list | tuple):
            return tuple(template(name, item, use) for item in x)
        if isinstance(x, Tensor) and use is Use.SHAPE_ONLY:
            return type_of(geometry_of(x))
        if isinstance(x, Tensor) or (type(x) in NUMBERS and use is Use.RUNTIME):
            names.append(name)
            return Ref(len(names) - 1)
        return None if use is Use.IGNORED else to_numpy(x) if isinstance(x, torch.dtype) else x

    templates = {name: template(name, x, call.operator.uses[name]) for name, x in call.given.items()}
    for name, default in call.operator.defaults.items():
        templates.setdefault(name, template(name, default, Use.STATIC))
    return templates, names


def _common_dtype(call: Call, lowering: Lowering, results: Sequence[Type]) -> np.dtype:
    """The dtype that operands are promoted to, and that numbers follow."""
    if results and lowering.precision is not Precision.COMPARE:
        return next((type_.dtype for type_ in results if type_ is not _ABSENT), _ABSENT.dtype)
    uses = call.operator.uses
    promoted = [
        x for name, x in call.given.items() if name not in lowering.keep and uses[name] is Use.RUNTIME
    ]
    operands = [x for x in pytree.tree_leaves(promoted) if x is not None] or call.tensors()[:1] or [0.0]
    return to_numpy(infer.promoted(operands))


def _narrowed(traced: Any, call: Call, lowering: Lowering) -> Any:
    """The result types of a lowering that computed in fp32, for a call that may have been made in half."""
    floats = [t.dtype for t in call.types if not t.host and precision.is_float(t.dtype)]
    if lowering.precision is Precision.EXACT or not floats or not precision.is_half(floats[0]):
        return traced
    types, structure = pytree.tree_flatten(traced, lambda x: isinstance(x, Type))
    narrow = [t is not None and t.dtype == np.float32 and i not in lowering.wide for i, t in enumerate(types)]
    return pytree.tree_unflatten([t.to(floats[0]) if n else t for t, n in zip(types, narrow)], structure)


def _saturates(call: Call, results: Sequence[Type]) -> bool:
    """Results that are computed saturate. Those that are only copied or selected keep their infinities."""
    if not call.settings.saturate:
        return False
    if call.operator.base == "_to_copy":
        return precision.can_overflow(call.types[0].dtype, results[0].dtype)
    return call.operator.precision is not Precision.EXACT and call.operator.base != "where"


def _lower(call: Call, lowering: Lowering) -> Plan:
    templates, names = _templates(call)
    draws = int("key" in lowering.keywords)
    operands = call.types + [scalar(0).type] * 2 * draws
    templates["key"] = (Ref(len(names)), Ref(len(names) + 1)) if draws else templates.get("key")
    names += ["key"] * 2 * draws
    args = tuple(templates[name] for name in call.operator.positional)
    kwargs = tuple(
        (name, templates[name]) for name in sorted(lowering.keywords - {"out"}) if name in templates
    )

    def typed(results: tuple[Type, ...]) -> Op:
        policy = precision.resolve(
            lowering.precision,
            list(zip(names, operands)),
            results,
            common=_common_dtype(call, lowering, results),
            keep=(*lowering.keep, *["key"] * draws),
            cube=cube_steps(lowering.precision, call.settings),
            saturate=_saturates(call, results),
        )
        return Op(call.operator.name, tuple(operands), results, args, kwargs, lowering.pointwise, policy)

    def as_traced(op: Op) -> Op:
        plain = [tuple(type_._replace(layout=None) for type_ in types) for types in (op.operands, op.results)]
        return precision.bare(op.replace(operands=plain[0], results=plain[1]))

    targets = [call.given.get(name) for name in lowering.mutates]
    if lowering.meta:
        slots, structure = call.slots(call.infer())
    else:
        traced = _with_context(call, traced_results, as_traced(typed(())))
        if targets:
            traced = traced[: -len(targets)]
            traced = traced[0] if len(traced) == 1 else traced
        slots, structure = call.slots(_narrowed(traced, call, lowering))
    op = typed(_types(slots) + tuple(_ABSENT if t is None else type_of(geometry_of(t)) for t in targets))
    may_fail = bool(_with_context(call, kernel, as_traced(op)).checks)
    filler = None
    if lowering.precision is Precision.EXACT and "value" in names and operands[names.index("value")].host:
        filler = names.index("value"), TORCH[op.results[0].dtype]
    op = op.replace(may_fail=may_fail, may_overflow=isinstance(op.policy, Policy) and op.policy.saturate)
    return Plan(Captured(op, draws), slots, structure, lowering.mutates, filler)


def _with_context(call: Call, trace: Callable[[Op], Any], op: Op) -> Any:
    """JAX reports a dtype that a primitive does not take as a TypeError. Say it as torch would."""
    try:
        return trace(op)
    except TypeError as error:
        dtypes = ", ".join(str(x.dtype) for x in call.tensors())
        raise NotImplementedError(
            f"{call.operator.name} is not implemented for ({dtypes}): {error}"
        ) from error


def decomposed(call: Call, slots: Sequence[Slot | None], stand_in: Callable[[Tensor], Tensor]) -> list[Value]:
    """Run an op's decomposition, and give its results the types that torch declares for them."""
    entry = routes.DECOMPOSITIONS[call.operator.overload]  # type: ignore[index]

    def prepare(x: Tensor) -> Tensor:
        x = stand_in(x)
        return x.float() if entry.widen and x.dtype in _HALVES else x

    def conform(result: Tensor | None, slot: Slot | None) -> Value:
        geometry, format_ = slot or (contiguous(torch.float32, [0]), Format.ND)
        if result is None or 0 in geometry[1]:
            return read(wrap(None, geometry, format_))
        value = with_dtype(read(result.reshape(geometry[1])), geometry[0])
        return with_layout(saturated(value) if _saturates(call, [value.type]) else value, layout_of(format_))

    with private.below_autograd(), private.without_autocast(), Change(decomposing=True):
        args, kwargs = pytree.tree_map_only(Tensor, prepare, (call.args, call.kwargs))
        return [
            conform(*pair) for pair in zip(pytree.tree_leaves(entry.fn(*args, **kwargs)), slots, strict=True)
        ]


def _decompose(call: Call) -> Plan:
    slots, structure = call.slots(call.infer())

    def body(placeholders: list[Value]) -> list[Value]:
        values = (with_layout(value, None) for value in placeholders)
        return decomposed(call, slots, lambda x: wrap(next(values), contiguous(x.dtype, x.shape), Format.ND))

    return Plan(capture(call.operator.name, call.types, body), slots, structure)


def make_plan(call: Call) -> Plan:
    """Raises `Unsupported` if the lowering declines, and `ValueNeeded` if the decomposition reads a value."""
    refusals.check(call.operator.name, call.given, call.operator.precision)
    lowering = call.operator.lowering
    return _decompose(call) if lowering is None else _lower(call, lowering)
