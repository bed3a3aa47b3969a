"""The replacements for what torch does with tensors and storages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils.dlpack import DLDeviceType

from npujax.backend import devices, private
from npujax.config import chips, settings
from npujax.config.notices import warn_once
from npujax.patches.patching import Original
from npujax.tensor import aliases, formats, untyped

_no_shape = vars(UninitializedTensorMixin)["shape"].fget


def _npu(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    """Return this tensor on the npu: itself if it is there already, else a copy."""
    devices.init()
    return self.to(torch.device("npu", devices.index_of(device)), non_blocking=non_blocking, **kwargs)


def method(owner: type, name: str) -> Any:
    return _npu if name == "npu" else getattr(formats, name)


def print_from_the_host(original: Original, self: Tensor, indent: int) -> str:
    plain = self.device.type == "npu" and type(self) in (Tensor, torch.nn.Parameter)
    return original(self.cpu() if plain else self, indent)


def lazy_shape(self: Tensor) -> torch.Size:
    return _no_shape(self) if private.overrides_apply() else self.size()


def _lacks_double(x: Tensor) -> bool:
    if x.device.type != "npu" or x.dtype is torch.float64 or settings.current().chip is chips.IDEAL:
        return False
    warn_once("Ascend does not cast to float64 (double), and gives float32 instead")
    return True


def double(original: Original, self: Tensor, **kwargs: Any) -> Tensor:
    return self.float(**kwargs) if _lacks_double(self) else original(self, **kwargs)


def to_double(original: Original, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A call that also names a device keeps float64."""
    if args and args[0] is torch.float64 and _lacks_double(self):
        args = (torch.float32, *args[1:])
    elif not args and kwargs.get("dtype") is torch.float64 and "device" not in kwargs and _lacks_double(self):
        kwargs["dtype"] = torch.float32
    return original(self, *args, **kwargs)


def _indexed(x: Any) -> Any:
    plain = isinstance(x, str | torch.device) and str(x) == "npu"
    return torch.device("npu", devices.current_device()) if plain else x


def on_current_device(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") is not None:
        kwargs["device"] = _indexed(kwargs["device"])
    elif original.__name__ == "new_tensor" and args[0].device.type == "npu":
        kwargs["device"] = args[0].device
    return original(*map(_indexed, args), **kwargs)


def save_format(original: Original, tensor: Tensor) -> dict[str, bool]:
    is_ours = tensor.device.type == "npu" and hasattr(tensor.untyped_storage(), "_npujax")
    return original(tensor) | (formats.saved_tag(tensor) if is_ours else {})


def load_format(original: Original, tensor: Tensor, metadata: dict[str, bool]) -> None:
    original(tensor, metadata)
    if tensor.device.type == "npu":
        formats.restore_tag(tensor, metadata)


def new_storage(original: Original, cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return original(cls, *args, **kwargs)
    return untyped.create(*args, **kwargs)


def storage_method(original: Original, self: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    served = (
        getattr(untyped, original.__name__.lstrip("_").removesuffix("__"))
        if self.device.type == "npu"
        else original
    )
    return served(self, *args, **kwargs)


def dlpack_device(original: Original, self: Tensor) -> tuple[DLDeviceType, int]:
    return (DLDeviceType.kDLExtDev, self.device.index) if self.device.type == "npu" else original(self)


def to_dlpack(original: Original, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    capsule = original(data, *args, **kwargs)
    if data.device.type == "npu":
        aliases.lent.add(data.untyped_storage())
    return capsule


def from_dlpack(original: Original, capsule: Any) -> Tensor:
    tensor = original(capsule)
    if tensor.device.type == "npu":
        aliases.adopt(tensor)
    return tensor
