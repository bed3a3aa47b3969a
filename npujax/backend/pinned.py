"""Pinned memory. The device has no allocator for it, and ordinary memory serves as well."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.backend import private

_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_batches: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
listeners: list[Callable[[UntypedStorage], None]] = []


def mark(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise RuntimeError("only dense CPU tensors can be pinned")
    for tell in () if is_pinned(tensor) else (_pinned.add, *listeners):
        tell(tensor.untyped_storage())
    return tensor


def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    copy = mark(self.clone())
    if (caller := sys._getframe().f_back) and caller.f_globals.get("__name__", "").startswith(
        "torch.utils.data"
    ):
        _batches.add(copy.untyped_storage())
    return copy


def is_a_batch(storage: UntypedStorage) -> bool:
    """Whether a `DataLoader` pinned it."""
    return storage in _batches


def is_pinned(self: Tensor, device: Any = None) -> bool:
    return self.untyped_storage() in _pinned


def factory(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory") is not True:
        return original(*args, **kwargs)
    return mark(original(*args, **kwargs | {"pin_memory": False}))


@functools.cache
def serve_native_callers() -> torch.library.Library:
    """For C++ code that calls `empty_like` with `pin_memory`. It slows each CPU copy, so only on demand."""
    op = torch.ops.aten.empty_strided.default
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
        library.impl(op, functools.partial(factory, private.cpu_kernel(op)), "CPU")
    return library
