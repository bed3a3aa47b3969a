"""The ops that every device supplies: allocating, rebinding and resizing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.backend import devices, private, registration, timelines
from npujax.backend.private import OpOverload
from npujax.checks.order import races
from npujax.config import settings
from npujax.dispatch.define import host
from npujax.formats.ids import Format
from npujax.formats.rules import default_format, output_format
from npujax.runtime.recorder import recorder
from npujax.tensor import aliases, formats, writes
from npujax.tensor.geometry import Geometry, contiguous, extent, fills, flat, geometry_of
from npujax.tensor.storage import (
    allocate,
    storage_of,
    type_of,
)


@functools.lru_cache(maxsize=4096)
def _geometry(
    dtype: torch.dtype, size: tuple[int, ...], memory_format: torch.memory_format | None
) -> Geometry:
    return geometry_of(torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format))


@functools.lru_cache(maxsize=4096)
def _geometry_like(geometry: Geometry, memory_format: torch.memory_format | None) -> Geometry:
    like = torch.empty_strided(*geometry[1:], dtype=geometry[0], device="meta")
    key = private.Key.CompositeExplicitAutograd
    return geometry_of(
        private.call_kernel(torch.ops.aten.empty_like.default, key, like, memory_format=memory_format)
    )


def dtype_in(op: OpOverload, options: dict[str, Any], default: torch.dtype | None = None) -> torch.dtype:
    """Check a factory's options, and give the dtype that they ask for."""
    devices.index_of(options.get("device"))
    if options.get("pin_memory"):
        raise RuntimeError(f"{op.name()}: only dense CPU tensors can be pinned")
    return options.get("dtype") or default or torch.get_default_dtype()


def _filled(tensor: Tensor) -> Tensor:
    """With what torch documents for `torch.utils.deterministic.fill_uninitialized_memory`."""
    if torch.utils.deterministic.fill_uninitialized_memory and not recorder.context.muted:  # type: ignore[attr-defined]
        dtype = tensor.dtype
        inexact = dtype.is_floating_point or dtype.is_complex
        tensor.fill_(math.nan if inexact else True if dtype is torch.bool else torch.iinfo(dtype).max)
    return tensor


def _uninitialised(geometry: Geometry, format_: Format | None = None) -> Tensor:
    tensor = allocate(geometry, format_)
    return _filled(tensor) if torch.are_deterministic_algorithms_enabled() else tensor


@host("empty.memory_format")
def empty(op: OpOverload, size: Sequence[int], memory_format: Any = None, **options: Any) -> Tensor:
    return _uninitialised(_geometry(dtype_in(op, options), tuple(size), memory_format))


@host("empty_strided")
def empty_strided(op: OpOverload, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"{op.name()}: sizes {size} and strides {stride} do not describe a tensor")
    return _uninitialised((dtype_in(op, options), tuple(size), tuple(stride)))


def is_strided(options: dict[str, Any]) -> bool:
    return options.get("layout") in (None, torch.strided)


def geometry_like(op: OpOverload, self: Tensor, options: dict[str, Any]) -> Geometry:
    memory_format = options.get("memory_format")
    return _geometry_like((dtype_in(op, options, self.dtype), self.shape, self.stride()), memory_format)


@host("empty_like")
def empty_like(op: OpOverload, self: Tensor, **options: Any) -> Tensor:
    """Unlike torch's generic kernel, it keeps an internal format."""
    if not self.device.type == (options.get("device") or self.device).type == "npu" or not is_strided(
        options
    ):
        return private.call_kernel(op, private.Key.CompositeExplicitAutograd, self, **options)
    geometry = geometry_like(op, self, options)
    return _uninitialised(
        geometry, output_format("empty_like", type_of(geometry), [formats.operand(self)], settings.current())
    )


@host("resize_")
def resize_(
    op: OpOverload, self: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> Tensor:
    if tuple(size) != self.shape or memory_format is not None:
        known = storage_of(self).nbytes // self.itemsize
        writes.resize(self, _geometry(self.dtype, tuple(size), memory_format))
        added = storage_of(self).nbytes // self.itemsize - known
        if added > 0 and torch.are_deterministic_algorithms_enabled():
            _filled(self.detach().as_strided([added], [1], known))
    return self


@host("set_.source_Storage_storage_offset")
def set_storage(
    op: OpOverload, self: Tensor, source: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    untyped = source if isinstance(source, UntypedStorage) else source._untyped_storage
    if untyped.device != self.device:
        raise RuntimeError(
            f"{op.name()}: cannot set a tensor on {self.device} to a storage on {untyped.device}"
        )
    geometry = (self.dtype, tuple(size), tuple(stride)) if stride else contiguous(self.dtype, size)
    if offset < 0 or len(geometry[1]) != len(geometry[2]) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"{op.name()}: sizes {size}, strides {stride} and offset {offset} are not valid")
    if not aliases.is_owner(untyped):
        if extent(geometry) and offset * self.itemsize + extent(geometry) > untyped.nbytes():
            raise RuntimeError(f"{op.name()}: sizes {size} do not fit in this part of an npu storage")
        untyped, start = aliases.locate(untyped, self.itemsize)
        offset += start
    private.set_storage(self, untyped, offset, [0], [1])
    storage = storage_of(self)
    if extent(geometry) and offset * self.itemsize + extent(geometry) > untyped.nbytes():
        writes.resize(self, geometry)
        return self
    if storage.geometry == flat(torch.uint8, storage.nbytes) != geometry and self.dtype is not torch.bool:
        # Plain bytes, as `torch.load` leaves them. Typing them now spares each later read a bitcast.
        typed = geometry if fills(geometry, storage.nbytes) else flat(self.dtype, storage.nbytes)
        storage.recast(typed, default_format(len(typed[1])))
    return private.set_storage(self, untyped, offset, *geometry[1:])


@host("set_.source_Storage")
def set_whole_storage(op: OpOverload, self: Tensor, source: Any) -> Tensor:
    return set_storage(op, self, source, 0, [source.nbytes() // self.itemsize])


@host("set_.source_Tensor")
def set_tensor(op: OpOverload, self: Tensor, source: Tensor) -> Tensor:
    if self.device != source.device:
        raise RuntimeError(f"{op.name()}: cannot set a tensor on {self.device} to one on {source.device}")
    return set_storage(
        op, self, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride()
    )


@host("set_.default")
def set_empty(op: OpOverload, self: Tensor) -> Tensor:
    return set_tensor(op, self, allocate(contiguous(self.dtype, [0])))


@host("_lazy_clone")
def lazy_clone(op: OpOverload, self: Tensor) -> Tensor:
    """A clone of a storage shares its value until either is written."""
    storage_of(self)  # An alias moves to its owner first.
    return private.tensor_on(self.untyped_storage().clone(), *geometry_of(self), int(self.storage_offset()))


for _kind, _names in {
    "dynamically quantised": ("quantize_per_tensor_dynamic",),
    "compressed sparse": ("_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr", "_to_sparse_bsc"),
}.items():
    host(*_names, refuses=True)(functools.partial(registration.refuse, _kind))

host(
    schema="""npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, int? input_dtype=None)
    -> Tensor""",
    renames={"self": "input"},
    meta=lambda x: x.new_empty(x.shape),
    grad=lambda cotangents, wanted, /, **arguments: [cotangents[0]],
)(formats.converted)


@host("record_stream", across_devices=True)
def record_stream(op: OpOverload, self: Tensor, stream: Any) -> None:
    races.record_stream(storage_of(self), timelines.numbered(stream.device_index, stream.stream_id))
