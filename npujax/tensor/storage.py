"""A tensor is a view of a storage, and the storage owns the value.

torch keeps the sizes, strides and aliasing of npu tensors as it does for any others. Its storage object
points at a made-up address and carries our `Storage` as an attribute.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.backend import private
from npujax.config import settings
from npujax.formats.ids import INTERNAL, Format, layout_of
from npujax.formats.packing import physical
from npujax.formats.rules import default_format
from npujax.graph import Op, Type, Value, primitive, scalar
from npujax.graph.window import window
from npujax.precision import can_overflow, is_float
from npujax.runtime.failures import stale
from npujax.runtime.recorder import recorder
from npujax.tensor import aliases
from npujax.tensor.allocator import Claim
from npujax.tensor.dtypes import TORCH, to_numpy
from npujax.tensor.geometry import Geometry, extent, fills, flat, memory_order
from npujax.tensor.memory import address, memory_of, pieces
from npujax.tensor.regions import Region, Unwritten
from npujax.tensor.watch import NEVER, watch


class Storage:
    """The value has the logical shape of `geometry`, which is dense. None stands for uninitialised memory."""

    __slots__ = (
        *("__weakref__", "claim", "format", "geometry", "memory", "nbytes", "on_write", "value"),
        *("born", "history", "is_result", "last_read", "last_write", "unwritten"),
    )

    def __init__(
        self, geometry: Geometry, format_: Format, value: Value | None = None, claim: Claim | None = None
    ) -> None:
        self.value: Value | None = None
        self.claim, self.nbytes = claim, 0  # Only the first counts the padding of a format.
        self.history: Any = None  # Once the watch is awake, it takes the place of the two stamps.
        self.on_write: Callable[[], None] | None = None  # Told beforehand, if another process has a copy.
        self.memory = recorder.context.scratch or memory_of(recorder.index)
        self.born = call = watch.call
        self.is_result = value is not None  # Then the call that made it has written all of it.
        self.last_read = self.last_write = NEVER
        self.rebind(geometry, format_, value)
        self.unwritten = Unwritten(call, self.nbytes) if value is None else None

    def rebind(self, geometry: Geometry, format_: Format, value: Value | None) -> None:
        nbytes = extent(geometry)
        claimed = physical(type_of(geometry, format_)).nbytes if format_ in INTERNAL else nbytes
        if (old := self.claim) is None:
            self.claim = self.memory.claim(
                claimed, geometry, None, recorder.context.depth > 1 or pieces.open > 0
            )
        elif old.nbytes != claimed:
            self.claim = self.memory.claim(claimed, geometry, old.note, old in pieces.claims)
            self.memory.release(old)
        self.geometry, self.format, self.nbytes = geometry, format_, nbytes
        self.assign(value, False)

    def assign(self, value: Value | None, is_write: bool = True) -> None:
        if (capture := recorder.context.capture) is not None:
            capture.touch(self, reading=False)
        elif is_write and self.on_write is not None:
            self.on_write()
        if value is not None:
            value.hold()  # First: after a Ctrl-C between the two, a spare hold does no harm.
        old, self.value = self.value, value
        if old is not None:
            old.overwritten = True
            old.release()

    @private.hidden_from_dynamo
    def __del__(self) -> None:
        if self.claim is not None:
            self.memory.release(self.claim)
        if self.history is not None:
            watch.on_free(self)
        if self.value is not None:
            self.value.release()

    @property
    def type(self) -> Type:
        return type_of(self.geometry, self.format)

    def current(self) -> Value:
        if (capture := recorder.context.capture) is not None:
            capture.touch(self, reading=True)
        if self.value is None:
            return emit("zeros", self.type)
        if self.value.error is not None:
            raise stale(self.value.error)
        return self.value

    def define(self, region: Region) -> None:
        """Note that a region has been written."""
        if self.unwritten is not None:
            self.unwritten = self.unwritten.after(region, self.nbytes)

    def or_unchanged(self, value: Value, geometry: Geometry, offset: int) -> Value:
        """What to write to a view, so that it stays as it is if a check behind `value` fails."""
        if not value.unchecked or self.value is None or self.value.error is not None or recorder.capturing:
            return value
        return emit("rollback", value.type, _view(self.value, self.geometry, geometry, offset), value)

    def untyped(self) -> UntypedStorage:
        """A new torch storage object for this storage."""
        untyped = private.storage_at(address(self.nbytes), self.memory.device, self.nbytes)
        untyped._npujax = self  # type: ignore[attr-defined]
        return untyped

    def recast(self, geometry: Geometry, format_: Format) -> None:
        """Hold the same bytes, as far as they reach, under another geometry or format."""
        value = None
        if self.value is not None and extent(geometry) and self.nbytes:
            value, held = self.current(), self.geometry
            if extent(geometry) != self.nbytes:
                resized = flat(geometry[0], extent(geometry))
                value, held = emit("resize", type_of(resized), value, static=(memory_order(held),)), resized
            value = with_layout(_view(value, held, geometry, 0), layout_of(format_))
        self.rebind(geometry, format_, value)
        if value is None:
            self.unwritten = Unwritten(watch.call or self.born, self.nbytes)
        elif self.unwritten is not None:
            self.unwritten = self.unwritten.resized(self.nbytes)


def type_of(geometry: Geometry, format_: Format = Format.ND) -> Type:
    return Type(tuple(geometry[1]), to_numpy(geometry[0]), layout_of(format_))


def storage_of(tensor: Tensor) -> Storage:
    try:
        return tensor.untyped_storage()._npujax  # type: ignore[attr-defined]
    except AttributeError:
        pass
    return aliases.adopt(tensor)._npujax  # type: ignore[attr-defined]


def wrap(value: Value | None, geometry: Geometry, format_: Format) -> Tensor:
    """A new tensor with a dense geometry."""
    dtype, shape, stride = geometry
    return private.tensor_on(
        Storage(geometry, format_, value).untyped(), dtype, shape, stride, 0, recorder.index
    )


def allocate(geometry: Geometry, format_: Format | None = None) -> Tensor:
    to_numpy(geometry[0])
    held = geometry if memory_order(geometry) is not None else flat(geometry[0], extent(geometry))
    storage = Storage(held, default_format(len(geometry[1])) if format_ is None else format_)
    return private.tensor_on(storage.untyped(), *geometry, 0, recorder.index)


@functools.lru_cache(maxsize=8192)
def _primitive(name: str, operands: tuple[Type, ...], result: Type, static: tuple[object, ...]) -> Op:
    recorder.executor.check_fits(
        f"a {TORCH[result.dtype]} tensor of size {list(result.shape)}", result.nbytes
    )
    pointwise = name in ("convert", "rollback", "conjugate", "negate")
    return primitive(name, operands, result, *static, pointwise=pointwise, may_overflow=name == "saturate")


def emit(name: str, result: Type, *operands: Value, static: tuple[object, ...] = ()) -> Value:
    """Record one of the IR's own ops."""
    op = _primitive(name, tuple([value.type for value in operands]), result, static)
    return recorder.trace.record(op, operands)[0]


def with_layout(value: Value, layout: Format | None) -> Value:
    if value.type.layout is layout:
        return value
    return emit("format_cast", value.type._replace(layout=layout), value)


def with_dtype(value: Value, dtype: torch.dtype) -> Value:
    target = to_numpy(dtype)
    if value.type.dtype == target:
        return value
    if torch.float4_e2m1fn_x2 in (dtype, TORCH.get(value.type.dtype)):
        raise NotImplementedError("float4_e2m1fn_x2 holds two values in each element: use npu_dtype_cast")
    converted = emit("convert", value.type.to(target), value)
    return (
        saturated(converted)
        if settings.current().saturate and can_overflow(value.type.dtype, target)
        else converted
    )


def saturated(value: Value) -> Value:
    return emit("saturate", value.type, value) if is_float(value.type.dtype) else value


@functools.lru_cache(maxsize=16384)
def _locate(held: Geometry, geometry: Geometry, offset: int) -> tuple[Type, tuple[object, ...], bool]:
    """A view's type, the static arguments with which `view` and `update` find it, and whether it sees all."""
    dtype, shape, stride = geometry
    if offset * dtype.itemsize + extent(geometry) > extent(held):
        raise RuntimeError(
            f"a {dtype} tensor with sizes {list(shape)}, strides {list(stride)} and storage offset {offset} "
            f"is out of bounds for its storage of {extent(held)} bytes"
        )
    place = window(tuple(shape), stride, offset, extent(held) // dtype.itemsize)
    return type_of(geometry), (memory_order(held), place), place.frame == place.box


def _view(value: Value, held: Geometry, geometry: Geometry, offset: int) -> Value:
    if geometry == held:
        return value
    if 0 in geometry[1]:
        return emit("zeros", type_of(geometry))
    type_, static, whole = _locate(held, geometry, offset)
    if whole:
        return emit("view_all", type_, value, static=static)
    return emit("view", type_, value, scalar(offset), static=static)


def _resolve_bits(tensor: Tensor, value: Value) -> Value:
    if tensor.is_conj():
        value = emit("conjugate", value.type, value)
    return emit("negate", value.type, value) if tensor.is_neg() else value


def read_from(storage: Storage, tensor: Tensor, geometry: Geometry) -> Value:
    offset, call = int(tensor.storage_offset()), watch.call
    value = storage.current()
    if geometry != storage.geometry:
        value = _view(value, storage.geometry, geometry, offset)
    if call is not None:
        if watch.awake:
            watch.on_access(storage, Region(geometry, offset), False)
        else:
            storage.last_read = call, geometry, offset
        if storage.unwritten is not None and watch.postponed is None and not recorder.capturing:
            watch.postponed = []
    return _resolve_bits(tensor, value) if tensor.is_conj() or tensor.is_neg() else value


def read(tensor: Tensor) -> Value:
    return read_from(storage_of(tensor), tensor, (tensor.dtype, tensor.shape, tensor.stride()))


def write(tensor: Tensor, value: Value) -> None:
    """Give the storage a new value, in which the tensor's elements are `value`."""
    geometry: Geometry = (tensor.dtype, tensor.shape, tensor.stride())
    if 0 in geometry[1]:
        return
    storage, offset = storage_of(tensor), int(tensor.storage_offset())
    held, layout = storage.geometry, storage.format if storage.format in INTERNAL else None
    if watch.awake:
        watch.on_access(storage, Region(geometry, offset), True)
    elif watch.call is not None:
        storage.last_write = watch.call, geometry, offset
    value = storage.or_unchanged(_resolve_bits(tensor, with_dtype(value, tensor.dtype)), geometry, offset)
    if geometry == held or fills(geometry, storage.nbytes):
        storage.assign(with_layout(_view(value, geometry, held, 0), layout))
    else:
        _, static, _ = _locate(held, geometry, offset)
        storage.assign(emit("update", storage.type, storage.current(), value, scalar(offset), static=static))
    if storage.unwritten is not None and not recorder.capturing:
        if watch.postponed is not None:
            watch.postponed.append((storage, Region(geometry, offset)))
        elif geometry == held:
            storage.unwritten = None
        else:
            storage.define(Region(geometry, offset))
