"""Storages that torch makes from an address: a slice of another storage, or what comes in through DLPack.

They carry no value. A tensor on one is moved to the storage that owns the address, and is then an ordinary view.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from npujax.backend import private

lent: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
"""Those whose addresses are known to have been handed out. They spare the search through all objects."""


def is_owner(untyped: UntypedStorage) -> bool:
    return hasattr(untyped, "_npujax")


def _all_storages() -> Iterator[UntypedStorage]:
    """Nothing lists them, since that would slow each op."""
    yield from (x for x in gc.get_objects() if type(x) is UntypedStorage)


def locate(untyped: UntypedStorage, itemsize: int) -> tuple[UntypedStorage, int]:
    """The storage that owns these bytes, and the element of it at which they start."""
    if untyped.device.type != "npu":
        raise RuntimeError(f"expected a tensor with npu memory, but its memory is on {untyped.device}")
    if not untyped.nbytes():
        return torch.empty(0, device=untyped.device).untyped_storage(), 0
    for owner in filter(is_owner, itertools.chain(list(lent), _all_storages())):
        start = untyped.data_ptr() - owner.data_ptr()
        if 0 <= start <= owner.nbytes() - untyped.nbytes() and owner.device == untyped.device:
            if start % itemsize:
                raise RuntimeError(
                    f"npujax cannot have elements of {itemsize} bytes start at byte {start} of an npu storage. "
                    "Clone that part of the storage first"
                )
            lent.add(owner)
            return owner, start // itemsize
    raise RuntimeError(
        f"the {untyped.nbytes()} bytes at {untyped.data_ptr():#x} belong to no tensor on {untyped.device}. "
        "Their storage has been freed or resized, or npujax did not make it"
    )


def adopt(tensor: Tensor) -> UntypedStorage:
    """Move a tensor to the storage that owns its bytes, and return that."""
    owner, start = locate(tensor.untyped_storage(), tensor.itemsize)
    private.set_storage(tensor, owner, start + tensor.storage_offset(), tensor.shape, tensor.stride())
    return owner
