"""Pinned memory. The device has no allocator for it, and ordinary memory serves as well."""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.backend.patching import Patch, PatchSet

_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _mark(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise RuntimeError("only dense CPU tensors can be pinned")
    _pinned.add(tensor.untyped_storage())
    return tensor


def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    return _mark(self.clone())


def is_pinned(self: Tensor, device: Any = None) -> bool:
    return self.untyped_storage() in _pinned


factories = PatchSet()
"""Applied once a program imports `torch_npu` or uses the device, since they cost each caller a little."""


def _factory(original: Patch, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory") is not True:
        return original(*args, **kwargs)
    return _mark(original(*args, **kwargs | {"pin_memory": False}))


for _name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"):
    factories(_name, torch)(_factory)
    factories(f"{_name}_like", torch)(_factory)
for _name in ("tensor", "empty_strided", "arange", "randperm"):
    factories(_name, torch)(_factory)
for _name in ("new_empty", "new_zeros", "new_ones", "new_full"):
    factories(_name, torch.Tensor)(_factory)


@functools.cache
def serve_native_callers() -> torch.library.Library:
    """For C++ code that calls `empty_like` with `pin_memory`. It slows each CPU copy, so only on demand."""
    op = torch.ops.aten.empty_strided.default
    native = functools.partial(
        torch.library.get_kernel(op, "CPU").call_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    )
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
        library.impl(op, functools.partial(_factory, native), "CPU")
    return library
