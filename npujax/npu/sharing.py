"""Sending tensors and events to other processes.

A card shares the memory. npujax sends a copy of the storage, and warns of a write that the other side would have seen.
"""

from __future__ import annotations

import contextlib
import time
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from npujax.backend import devices, private
from npujax.checks import sites
from npujax.checks.order.reports import report, upstream
from npujax.formats.ids import INTERNAL, Format, layout_of
from npujax.graph import Value
from npujax.npu.streams import Event
from npujax.runtime.recorder import recorder
from npujax.runtime.shapes import Unknown
from npujax.tensor import leases
from npujax.tensor.geometry import Geometry
from npujax.tensor.storage import Storage, storage_of, type_of, with_layout

_SOURCE = upstream("csrc/ipc/StorageSharing.cpp")
_GRACE = 0.25
"""The seconds after its arrival in which a sender that only forgets a tensor is given time to do so."""


class _Share:
    """A storage's `on_write` once it has been sent or received."""

    def __init__(self, key: leases.Key, untyped: UntypedStorage, *, is_received: bool) -> None:
        self.lease, self.is_received = leases.Lease(key), is_received
        self.untyped = weakref.ref(untyped)
        self.written = 0  # When it last was, by a clock that all processes share.
        self.is_settled = False  # Until it is sent or received again, there is nothing more to say.
        self.patient_until = 0.0
        _shares[key] = self

    def __call__(self) -> None:
        if not self.is_settled:
            while (is_shared := self.lease.has_peers()) and time.monotonic() < self.patient_until:
                time.sleep(_GRACE / 50)
            if is_shared:
                site = sites.here()
                warnings.warn_explicit(
                    "This writes to an npu tensor that another process may still hold. A card shares its memory, but "
                    "npujax sent a copy, so the other process will not see the write. Write to a clone, or send the "
                    "result.",
                    RuntimeWarning,
                    site.file,
                    site.line,
                )
            self.is_settled = True
        self.written = time.monotonic_ns()


_shares: weakref.WeakValueDictionary[leases.Key, _Share] = weakref.WeakValueDictionary()


def _share_of(untyped: UntypedStorage) -> _Share | None:
    return untyped._npujax.on_write  # type: ignore[attr-defined]


@dataclass
class _Copy:
    """A storage on its way to another process."""

    key: leases.Key
    written: int
    geometry: Geometry
    format: Format
    content: np.ndarray | Unknown | None
    _opened: dict[int, UntypedStorage] = field(default_factory=dict)

    def _value(self) -> Value | None:
        if self.content is None:
            return None
        is_known = isinstance(self.content, np.ndarray)
        value = recorder.upload(self.content) if is_known else Value(type_of(self.geometry), self.content)
        return with_layout(value, layout_of(self.format))

    def open(self, index: int) -> UntypedStorage:
        if index not in self._opened:
            with recorder.on(index):
                self._opened[index] = self._arrive(index)
                recorder.step()
        return self._opened[index]

    def _arrive(self, index: int) -> UntypedStorage:
        """A process has one storage for each that was sent, however often it comes, with the latest content."""
        share = _shares.get(self.key)
        if share is None or (untyped := share.untyped()) is None:
            untyped = Storage(self.geometry, self.format, self._value()).untyped()
            with contextlib.suppress(FileNotFoundError):  # The sender has ended, and so shares nothing.
                share = share or _Share(self.key, untyped, is_received=True)
                share.untyped, share.written = weakref.ref(untyped), self.written
                untyped._npujax.on_write = share  # type: ignore[attr-defined]
        elif self.written > share.written:
            untyped._npujax.rebind(self.geometry, self.format, self._value())  # type: ignore[attr-defined]
            untyped._npujax.unwritten, share.written = None, self.written  # type: ignore[attr-defined]
        if share is not None:
            share.lease.count(-1)
            share.is_settled, share.patient_until = False, time.monotonic() + _GRACE
        return untyped


class _Handle:
    """Pickling it makes the copy. Pickle does that once in each message, however many views the storage has."""

    def __init__(self, untyped: UntypedStorage) -> None:
        self._untyped = untyped

    def open(self, index: int) -> UntypedStorage:
        return self._untyped

    def __reduce__(self) -> tuple[Any, ...]:
        storage: Storage = self._untyped._npujax  # type: ignore[attr-defined]
        with recorder.on(self._untyped.device.index):
            content = None if storage.value is None else recorder.fetch(with_layout(storage.current(), None))
            if content is not None and type(content) is not Unknown:
                content = np.array(content)
            share = _share_of(self._untyped) or _Share(leases.new_key(), self._untyped, is_received=False)
            storage.on_write, share.is_settled = share, False
            share.lease.count(1)
            return _Copy, (share.lease.key, share.written, storage.geometry, storage.format, content)


_handles: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()


def _refuse(rule: str, problem: str, instead: str) -> None:
    report(f"sharing.{rule}", "refused", "torch.multiprocessing", problem, instead, _SOURCE)


def reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """The arguments are in upstream's order, since programs change the device among them."""
    storage, untyped = storage_of(tensor), tensor.untyped_storage()
    if storage.format in INTERNAL:
        _refuse(
            "format",
            f"cannot send a tensor in {storage.format.name} to another process",
            "cast it to ND first",
        )
    if (share := _share_of(untyped)) is not None and share.is_received:
        _refuse("received", "cannot send on a tensor that came from another process", "send a clone of it")
    if tensor.is_conj() or tensor.is_neg():  # No argument carries these bits.
        with torch.no_grad():
            return reduce_tensor(tensor.resolve_conj().resolve_neg().requires_grad_(tensor.requires_grad))
    torch.utils.hooks.warn_if_has_hooks(tensor)
    view = (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        torch.TypedStorage,
        tensor.dtype,
    )
    place = tensor.device.index, _handles.setdefault(id(untyped), _Handle(untyped)), untyped.nbytes(), 0
    return rebuild_npu_tensor, (*view, *place, tensor.requires_grad, None, 0, None, False)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: Any,
    storage_handle: Any,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: Any,
    ref_counter_offset: Any,
    event_handle: Any,
    event_sync_required: Any,
) -> Tensor:
    """The tensor that `torch.multiprocessing.reductions.reduce_tensor` took apart.

    The handle holds the finished copy, so it needs no counter and no event.
    """
    devices.init()
    index = devices.index_of(storage_device)
    if storage_handle is None or not storage_size_bytes:
        untyped = torch.empty(0, device=torch.device("npu", index)).untyped_storage()
    elif isinstance(storage_handle, _Copy | _Handle) and not storage_offset_bytes:
        untyped = storage_handle.open(index)
    else:
        raise ValueError(
            "rebuild_npu_tensor: the handle and its offset must come from npujax's reduce_tensor"
        )
    tensor = private.tensor_on(untyped, dtype, [0], [1]).set_(
        untyped, tensor_offset, tensor_size, tensor_stride
    )
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def reduce_event(event: Event) -> tuple[Any, ...]:
    handle = event.ipc_handle()
    return rebuild_npu_event, (event.device, handle)


def rebuild_npu_event(device: Any, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)
