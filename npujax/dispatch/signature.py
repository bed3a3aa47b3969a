"""Splitting a call into its operands, which vary, and its signature, which decides the op."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npujax.backend import schema
from npujax.backend.private import OpOverload
from npujax.config import settings
from npujax.dispatch import routes
from npujax.formats.ids import INTERNAL
from npujax.graph import Value, scalar
from npujax.lowering.registry import FACTS, LOWERINGS, Lowering
from npujax.runtime.recorder import recorder
from npujax.tensor.storage import read_from, storage_of
from npujax.tensor.transfer import upload

NUMBERS = (bool, int, float, complex)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum")


class Use(enum.Enum):
    """What becomes of an argument."""

    ARRAY = enum.auto()  # It is one operand, even if it is a list or on the CPU.
    RUNTIME = enum.auto()  # Tensors and numbers are operands.
    STATIC = enum.auto()  # Tensors are operands, and numbers are part of the signature.
    READ = enum.auto()  # Even a tensor's values are part of the signature.
    SHAPE_ONLY = enum.auto()
    IGNORED = enum.auto()


@dataclass(frozen=True, eq=False)
class Operator:
    """An op that has a lowering."""

    name: str
    overload: OpOverload | None
    lowering: Lowering
    uses: dict[str, Use]
    """Every parameter, in order."""
    positional: tuple[str, ...]
    defaults: dict[str, Any]

    @property
    def base(self) -> str:
        """The name without namespace and overload."""
        return self.name.partition("::")[2].partition(".")[0]

    @property
    def pointwise(self) -> bool:
        return self.lowering.pointwise or (
            self.overload is not None and torch.Tag.pointwise in self.overload.tags
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.positional, args)), **kwargs}

    def is_operand(self, name: str, number: Any) -> bool:
        if (is_static := self.lowering.static_if.get(name)) is not None:
            return not is_static(number)
        return self.uses[name] in _OPERANDS


_OPERANDS = (Use.RUNTIME, Use.ARRAY)
_READ, _SHAPE_ONLY = Use.READ, Use.SHAPE_ONLY  # Looking up a member of an enum is slow.


def _use(name: str, kind: str, entry: Lowering) -> Use:
    named = {Use.READ: entry.static, Use.SHAPE_ONLY: entry.shape_only, Use.ARRAY: entry.runtime}
    usual = Use.RUNTIME if "number" in kind or "Tensor" in kind else Use.STATIC
    return Use.IGNORED if name == "generator" else next((use for use in named if name in named[use]), usual)


@functools.cache
def operator(op: OpOverload | str) -> Operator | None:
    """A string names a private lowering, which torch does not know. Its Python parameters serve as its schema."""
    if isinstance(op, str):
        own = LOWERINGS[op]
        parameters = [p for p in own.parameters.values() if p.name not in FACTS]
        uses = {name: _use(name, "", own) for name in (*(p.name for p in parameters), "generator")}
        positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return Operator(op, None, own, uses, positional, defaults)
    if not isinstance(entry := routes.ROUTES.get(op), Lowering):
        return None
    uses = {a.name: _use(a.name, "" if entry.schema else str(a.type), entry) for a in op._schema.arguments}
    # torch gives a default overload no suffix, but in the registry a bare name stands for all overloads.
    name = f"{op.name()}.default" if f"{op.name()}.default" in LOWERINGS else op.name()
    if entry.schema:  # Its arguments come by name, and with their defaults.
        return Operator(name, op, entry, uses, (), {})
    return Operator(name, op, entry, uses, schema.positional(op), schema.defaults(op))


def frozen(x: Any) -> Any:
    return tuple(map(frozen, x)) if isinstance(x, list) else x


def dtype_of_numbers(numbers: Sequence[Any]) -> torch.dtype:
    return torch.float32 if any(isinstance(n, float | torch.SymFloat) for n in numbers) else torch.int64


def takes_cpu_tensors(op: OpOverload | None) -> bool:
    """On the 950, `prepare_binary_tensors` in Ascend/op-plugin moves an operand of any size to the npu."""
    return op is not None and op._opname in _COMPARISONS and settings.current().chip.family == "950"


def mixed_devices(op: str, name: str, tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{op}: Expected all tensors to be on the same device, but found at least two devices, "
        f"npu:{recorder.index} and {tensor.device}! (argument {name!r}, of size {list(tensor.shape)})"
    )


def _describe(op: Operator, name: str, x: Any, operands: list[Value]) -> Any:
    if x is None:  # Asking whether something else is a tensor is slow.
        return None
    use, kind = op.uses[name], type(x)
    if kind is Tensor or (kind not in NUMBERS and isinstance(x, Tensor)):
        if use is _READ:
            return x.dtype, frozen(x.tolist())
        geometry = (x.dtype, x.shape, x.stride())
        storage = getattr(x.untyped_storage(), "_npujax", None)
        # A 0-d CPU tensor goes with any device.
        if storage is None and not (
            x.is_cpu and (use is Use.ARRAY or not x.shape or takes_cpu_tensors(op.overload))
        ):
            if x.device.type != "npu":
                raise mixed_devices(op.lowering.name or op.name, name, x)
            storage = storage_of(x)
        if use is _SHAPE_ONLY:
            return geometry, storage and storage.format
        value = upload(x) if storage is None else read_from(storage, x, geometry)
        operands.append(value)
        # Some format rules look at how a view lies in its packed storage.
        packed = storage is not None and storage.format in INTERNAL and storage.geometry
        return geometry, storage and storage.format, packed
    if kind in NUMBERS:
        if not op.is_operand(name, x):
            return kind, x if x else repr(x)  # -0.0 equals 0.0
        operands.append(scalar(x))
        return operands[-1].type
    if kind is list and use is Use.ARRAY:
        operands.append(upload(torch.tensor(x, dtype=dtype_of_numbers(x), device="cpu")))
        return operands[-1].type
    if kind is list or isinstance(x, tuple):
        return tuple([_describe(op, name, item, operands) for item in x])
    return None if use is Use.IGNORED else x


def split(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Hashable], list[Value]]:
    operands: list[Value] = []
    signature = []
    for name, x in zip(op.positional, args):
        signature.append(_describe(op, name, x, operands))
    for name, x in kwargs.items():
        signature += name, _describe(op, name, x, operands)
    signature.append(torch.get_default_dtype())
    return signature, operands
