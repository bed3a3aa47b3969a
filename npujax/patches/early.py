"""What registering the device changes in torch. Each patch closes a hole in its support for Python devices.

`tests/device/test_patches.py` shows what would break without it.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.backend import generator, pinned
from npujax.backend.guard import Guard as Guard
from npujax.backend.guard import parked
from npujax.backend.patching import Patch, PatchSet
from npujax.runtime.interrupts import Deferred

patch = PatchSet()


def install(aten: torch.library.Library) -> None:
    from npujax.npu import accelerator

    patch.apply()
    accelerator.install()
    _serve_generators()
    Tensor.npu = _npu  # type: ignore[attr-defined]
    Tensor.npu_format_cast = lambda *args, **kwargs: _formats().npu_format_cast(*args, **kwargs)  # type: ignore[attr-defined]
    Tensor.npu_format_cast_ = lambda *args, **kwargs: _formats().npu_format_cast_(*args, **kwargs)  # type: ignore[attr-defined]
    for key in ("CPU", "PrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    aten.impl("_pin_memory", pinned.pin_memory, "CPU")
    aten.impl("is_pinned", pinned.is_pinned, "CPU")


def _formats() -> Any:
    from npujax.tensor import formats

    return formats


def _storages() -> Any:
    from npujax.tensor import untyped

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

# Generators. torch's C++ makes none for a Python device, and its class is immutable.


def _serve_generators() -> None:
    native, meta = torch.Generator, type(torch.Generator)

    def make(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        from npujax.npu import devices

        if cls is not torch.Generator:
            return type.__call__(cls, *args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if device is None or torch.device(device).type not in devices.TYPES:
            return type.__call__(native, *args, **kwargs)
        return generator.Generator(devices.index_of(device))

    if meta is not type:
        meta.__call__ = make  # type: ignore[assignment]
        return

    class StandIn(type):
        """For releases in which not even the metaclass can be changed."""

        __call__ = make

        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, native) if cls is torch.Generator else super().__instancecheck__(x)

    torch.Generator = StandIn("Generator", (native,), {"__module__": "torch"})  # type: ignore[assignment, misc]


# Backward.


@patch("_engine_run_backward", torch.autograd, torch.autograd.graph)
def _backward_on_the_calling_thread(original: Patch, *args: Any, **kwargs: Any) -> Any:
    """The engine starts its device threads only once, perhaps before this device was registered.

    It calls the guard all the time, so once the device is in use a Ctrl-C waits for it to finish.
    """
    shield = Deferred() if torch.npu.is_initialized() else contextlib.nullcontext()  # type: ignore[attr-defined]
    try:
        with shield, torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)
    except SystemError:
        if not hasattr(parked, "error"):
            raise
    raise vars(parked).pop("error")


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


for _name in ("new", "clone", "resize_", "_write_file", "_set_from_file", "_byteswap"):
    _on_npu(_name)
