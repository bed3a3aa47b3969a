"""What registering the device changes in torch. Each patch closes a hole in its support for Python devices.

`tests/device/test_patches.py` shows what would break without it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.device import private

Patch = Callable[..., Any]


class PatchSet:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, str, Patch]] = []

    def __call__(self, name: str, *owners: Any) -> Callable[[Patch], Patch]:
        """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

        def decorate(fn: Patch) -> Patch:
            self._entries += [(owner, name, fn) for owner in owners]
            return fn

        return decorate

    def apply(self) -> None:
        for owner, name, fn in self._entries:
            patched = _wrap(getattr(owner, name), fn)
            setattr(owner, name, staticmethod(patched) if name == "__new__" else patched)


def _wrap(original: Patch, fn: Patch) -> Patch:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return fn(original, *args, **kwargs)

    return patched


patch = PatchSet()


def install(aten: torch.library.Library) -> None:
    patch.apply()
    Tensor.npu = _npu  # type: ignore[attr-defined]
    Tensor.npu_format_cast = lambda *args, **kwargs: _formats().npu_format_cast(*args, **kwargs)  # type: ignore[attr-defined]
    Tensor.npu_format_cast_ = lambda *args, **kwargs: _formats().npu_format_cast_(*args, **kwargs)  # type: ignore[attr-defined]
    for key in ("CPU", "PrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    aten.impl("_pin_memory", _pin_memory, "CPU")
    aten.impl("is_pinned", _is_pinned, "CPU")


def _formats() -> Any:
    from npujax.device import formats

    return formats


def _storages() -> Any:
    from npujax.device import untyped

    return untyped


# Moving tensors and modules.


def _npu(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    """Return this tensor on the npu: itself if it is there already, else a copy."""
    from npujax.npu import devices

    devices.init()
    return self.to(torch.device("npu", devices.index_of(device)), non_blocking=non_blocking, **kwargs)


def _can_swap_data(self: Tensor, other: Tensor) -> bool:
    """Lets `Module.npu()` set `param.data`, and so keep each Parameter, its ties and its optimizer."""

    def kind(t: Tensor) -> Any:
        keys = torch._C._dispatch_keys(t)
        if t.layout is torch.strided and not (t.is_quantized or t.is_nested):
            return (
                "dense"
                if t.device.type in ("cpu", "cuda", "mps", "xpu", "hpu", "mtia", "npu")
                else keys.raw_repr()
            )
        return t.layout if t.layout is not torch.strided else keys.raw_repr()

    return kind(self) == kind(other)


@patch("_tensor_str", torch._tensor_str)
def _print_from_the_host(original: Patch, self: Tensor, indent: int) -> str:
    """Formatting runs a dozen small ops, each of which would be a compile."""
    return original(self.cpu() if self.device.type == "npu" and type(self) in _PLAIN else self, indent)


_PLAIN = (Tensor, torch.nn.Parameter)

# Pinned memory. The device has no allocator for it, and ordinary memory serves as well.

_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _pin_memory(self: Tensor, device: Any = None) -> Tensor:
    copy = self.clone()
    _pinned.add(copy.untyped_storage())
    return copy


def _is_pinned(self: Tensor, device: Any = None) -> bool:
    return self.untyped_storage() in _pinned


# Backward. An exception in a hook unwinds through C++ destructors that call `Guard.type_` while it is still
# pending. Python turns that into a second exception, and one that leaves a destructor aborts the process.

_parked = threading.local()


class Guard(torch._C._acc.DeviceGuard):
    @private.hidden_from_dynamo
    def type_(self) -> Any:
        try:
            id(self)  # Any call of a builtin finds a pending exception.
        except SystemError as symptom:
            _parked.error = symptom.__cause__
        return _PRIVATE_USE


_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1


@patch("_engine_run_backward", torch.autograd, torch.autograd.graph)
def _backward_on_the_calling_thread(original: Patch, *args: Any, **kwargs: Any) -> Any:
    """The engine starts its device threads only once, perhaps before this device was registered."""
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)
    except SystemError:
        if not hasattr(_parked, "error"):
            raise
    raise vars(_parked).pop("error")


# Storages. torch's C++ would call the allocator that the device lacks, or read the made-up address.


@patch("__new__", UntypedStorage)
def _new_storage(original: Patch, cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return original(cls, *args, **kwargs)
    return _storages().create(*args, **kwargs)


def _on_npu(name: str) -> None:
    @patch(name, UntypedStorage)
    def method(original: Patch, self: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        served = getattr(_storages(), name.lstrip("_")) if self.device.type == "npu" else original
        return served(self, *args, **kwargs)


for _name in ("new", "clone", "_write_file", "_set_from_file", "_byteswap"):
    _on_npu(_name)


@patch("synchronize", torch.accelerator)
def _synchronize(original: Patch, device: Any = None, /) -> None:
    torch.npu.synchronize(device)  # type: ignore[attr-defined]
