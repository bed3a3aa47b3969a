"""Splitting a call into its operands, which vary, and its signature, which decides the op."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.backend import schema
from npujax.dispatch import routes
from npujax.formats.ids import INTERNAL
from npujax.graph import Value, scalar
from npujax.lowering.registry import LOWERINGS, Lowering
from npujax.precision import Precision
from npujax.runtime.stream import stream
from npujax.tensor.storage import read_from
from npujax.tensor.transfer import upload

NUMBERS = (bool, int, float, complex)


class Use(enum.Enum):
    """What becomes of an argument."""

    RUNTIME = enum.auto()  # Tensors and numbers are operands.
    STATIC = enum.auto()  # Tensors are operands, and numbers are part of the signature.
    SHAPE_ONLY = enum.auto()
    IGNORED = enum.auto()


@dataclass(frozen=True, eq=False)
class Operator:
    """An op that has a lowering or a decomposition."""

    name: str
    overload: OpOverload | None
    lowering: Lowering | None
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
        tagged = self.overload is not None and torch.Tag.pointwise in self.overload.tags
        return tagged or (self.lowering is not None and self.lowering.pointwise)

    @property
    def precision(self) -> Precision:
        if self.lowering is not None:
            return self.lowering.precision
        return Precision.WIDEN if routes.DECOMPOSITIONS[self.overload].widen else Precision.EXACT  # type: ignore[index]


def _use(name: str, kind: str, lowering: Lowering | None) -> Use:
    if name == "generator":
        return Use.IGNORED
    if lowering is None or name in lowering.static:
        return Use.STATIC
    if name in lowering.shape_only:
        return Use.SHAPE_ONLY
    return Use.RUNTIME if name in lowering.runtime or "number" in kind or "Tensor" in kind else Use.STATIC


@functools.cache
def operator(op: OpOverload | str) -> Operator | None:
    """A string names a lowering that has no schema. Its Python parameters serve instead."""
    if isinstance(op, str):
        entry = LOWERINGS[op]
        parameters = [p for p in entry.parameters.values() if p.name not in ("out", "key")]
        uses = {p.name: _use(p.name, "", entry) for p in parameters}
        positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return Operator(op, None, entry, {**uses, "generator": Use.IGNORED}, positional, defaults)
    lowering = routes.lowered_ops().get(op)
    if lowering is None and op not in routes.DECOMPOSITIONS:
        return None
    arguments = op._schema.arguments
    uses = {a.name: _use(a.name, str(a.type), lowering) for a in arguments}
    positional = tuple(a.name for a in arguments if not a.kwarg_only)
    # torch gives a default overload no suffix, but in the registry a bare name stands for all overloads.
    name = f"{op.name()}.default" if f"{op.name()}.default" in LOWERINGS else op.name()
    return Operator(name, op, lowering, uses, positional, schema.defaults(op))


def mixed_devices(op: str, name: str, tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"{op}: Expected all tensors to be on the same device, but found at least two devices, npu:{stream.index} and "
        f"{tensor.device}! (argument {name!r}, of size {list(tensor.shape)})"
    )


def _describe(op: Operator, name: str, x: Any, operands: list[Value]) -> Any:
    use = op.uses[name]
    if isinstance(x, Tensor):
        geometry = (x.dtype, x.shape, x.stride())
        storage = getattr(x.untyped_storage(), "_npujax", None)
        if storage is None and (x.shape or not x.is_cpu):  # A 0-d CPU tensor goes with any device.
            raise mixed_devices(op.name, name, x)
        if use is Use.SHAPE_ONLY:
            return geometry, storage and storage.format
        value = upload(x) if storage is None else read_from(storage, x, geometry)
        operands.append(value)
        # Some format rules look at how a view lies in its packed storage.
        packed = storage is not None and storage.format in INTERNAL and storage.geometry
        return geometry, storage and storage.format, packed
    kind = type(x)
    if kind in NUMBERS:
        if use is not Use.RUNTIME:
            return kind, x if x else repr(x)  # -0.0 equals 0.0
        operands.append(scalar(x))
        return operands[-1].type
    if kind is list or isinstance(x, tuple):
        return tuple([_describe(op, name, item, operands) for item in x])
    return None if use is Use.IGNORED else x


def split(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Hashable], list[Value]]:
    operands: list[Value] = []
    signature = [_describe(op, name, x, operands) for name, x in zip(op.positional, args)]
    for name, x in kwargs.items():
        signature += name, _describe(op, name, x, operands)
    signature.append(torch.get_default_dtype())
    return signature, operands
