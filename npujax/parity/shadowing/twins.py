"""For each live npu storage, what it would hold had the CPU run the same ops in fp32."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npujax.graph import Value
from npujax.parity.measures import widened
from npujax.parity.records import Row
from npujax.parity.shadowing.calls import on_npu
from npujax.tensor.storage import Storage, storage_of


@dataclass(frozen=True, slots=True)
class History:
    writer: Row | None = None
    origin: Row | None = None
    """The op that most of the accumulated error comes from."""
    error: float = 0.0
    after_fault: bool = False


@dataclass(slots=True)
class _Twin:
    value: Value | None
    """What this mirrors. A write that no op made, such as a collective's, ends the twin."""
    dtype: torch.dtype
    flat: Tensor | None
    """None while the npu's own values will do."""
    history: History


def _window(flat: Tensor, like: Tensor) -> Tensor:
    view = flat.as_strided(like.shape, like.stride(), like.storage_offset())
    return view.conj() if like.is_conj() else view


class Twins:
    """A twin is flat, like the storage, so that views and writes through them need no bookkeeping."""

    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Storage, _Twin] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._twins.clear()

    def find(self, x: Tensor) -> _Twin | None:
        if not on_npu(x) or x.is_neg():
            return None
        storage = storage_of(x)
        twin = self._twins.get(storage)
        return twin if twin is not None and twin.value is storage.value else None

    def history(self, x: Tensor) -> History:
        twin = self.find(x)
        return History() if twin is None else twin.history

    def read(self, x: Tensor) -> Tensor | None:
        twin = self.find(x)
        if twin is None or twin.flat is None:
            return None
        if twin.dtype is x.dtype:
            return _window(twin.flat, x)
        if twin.dtype.is_complex and twin.dtype.to_real() is x.dtype:
            return _window(torch.view_as_real(twin.flat), x)
        return None

    def write(self, x: Tensor, values: Tensor | None, history: History, before: _Twin | None) -> None:
        """After an op wrote `x`, whose twin was `before`. No `values` means the npu's own."""
        length = x.untyped_storage().nbytes() // x.itemsize
        covers = x.numel() == length
        flat = None if covers or before is None or before.dtype is not x.dtype else before.flat
        if flat is not None and len(flat) != length:
            flat = None
        if flat is None and values is not None:
            if covers:
                flat = torch.empty(length, dtype=values.dtype, device="cpu")
            else:
                flat = widened(x.as_strided([length], [1], 0).cpu())
        if flat is not None and 0 not in [s for n, s in zip(x.shape, x.stride()) if n > 1]:
            _window(flat, x).copy_(x.cpu() if values is None else values)
        else:
            flat = None
        if not covers and before is not None and before.history.error > history.error:
            history = replace(before.history, writer=history.writer)
        storage = storage_of(x)
        self._twins[storage] = _Twin(storage.value, x.dtype, flat, history)
