"""The `UntypedStorage` methods that need an allocator or an address, for npu storages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import UntypedStorage

from npujax.backend import tricks
from npujax.formats.rules import default_format
from npujax.runtime.recorder import recorder
from npujax.tensor import aliases
from npujax.tensor.geometry import flat
from npujax.tensor.memory import address
from npujax.tensor.storage import Storage
from npujax.tensor.watch import watch


def create(content: int | Sequence[int] = 0, *, device: Any) -> UntypedStorage:
    if isinstance(content, Sequence):
        return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()
    return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Upstream's does not keep the memory alive, and leaves that to a graph's pool. Here the alias has to."""
    return tensor.detach()


def new(self: UntypedStorage) -> UntypedStorage:
    return create(device=self.device)


def clone(self: UntypedStorage) -> UntypedStorage:
    """Values are immutable, so the copy can share one. It keeps the format too."""
    if not aliases.is_owner(self):
        return create(self.nbytes(), device=self.device).copy_(self)
    source: Storage = self._npujax  # type: ignore[attr-defined]
    with recorder.on(self.device.index):
        return Storage(source.geometry, source.format, source.value).untyped()


def getitem(self: UntypedStorage, index: Any) -> Any:
    aliases.lent.add(self)
    return super(UntypedStorage, self).__getitem__(index)


def resize_(self: UntypedStorage, nbytes: int) -> UntypedStorage:
    """Every tensor on the storage sees it, which is how FSDP frees a parameter and fills it again."""
    if not isinstance(nbytes, int) or nbytes < 0:
        raise RuntimeError(f"resize_: a storage's size is an int that is not negative, but got {nbytes!r}")
    if not aliases.is_owner(self):
        raise RuntimeError("resize_: a part of another npu storage is not resizable")
    storage: Storage = self._npujax  # type: ignore[attr-defined]
    with recorder.on(self.device.index):
        if nbytes != storage.nbytes:
            watch.reallocate(storage, nbytes)
            storage.recast(flat(storage.geometry[0], nbytes), default_format(1))
        if nbytes != self.nbytes():
            tricks.rebase(self, address(nbytes), nbytes)
    return self


def write_file(self: UntypedStorage, *args: Any) -> None:
    self.cpu()._write_file(*args)


def set_from_file(self: UntypedStorage, *args: Any) -> UntypedStorage:
    return self.copy_(UntypedStorage(self.nbytes())._set_from_file(*args))


def byteswap(self: UntypedStorage, *args: Any) -> None:
    staged = self.cpu()
    staged._byteswap(*args)
    self.copy_(staged)
