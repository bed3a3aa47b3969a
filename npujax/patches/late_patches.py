"""The changes to torch that wait until the device is first used, so that CPU programs never see them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from npujax.compile import backend
from npujax.config import chips, settings
from npujax.config.notices import warn_once
from npujax.patches import named
from npujax.patches.early import Patch, PatchSet
from npujax.runtime.stream import stream
from npujax.tensor import formats

patch = PatchSet()


def install() -> None:
    patch.apply()
    register_optimizer_step_post_hook(_cut_after_step)


def _cut_after_step(*hook_arguments: Any) -> None:
    """Each step of a training loop is then the same graph, whether or not the loop reads its loss."""
    if not torch.compiler.is_compiling():
        stream.submit()


# Ascend has no cast to float64. This is done at the method, where FakeTensor sees it too.


def _lacks_double(x: Tensor) -> bool:
    if x.device.type != "npu" or x.dtype is torch.float64:
        return False
    current = settings.current()
    if current.chip is chips.IDEAL or current.decomposing:
        return False
    warn_once("Ascend does not cast to float64 (double), and gives float32 instead")
    return True


@patch("double", Tensor)
def _double(original: Patch, self: Tensor, **kwargs: Any) -> Tensor:
    return self.float(**kwargs) if _lacks_double(self) else original(self, **kwargs)


@patch("to", Tensor)
def _to(original: Patch, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A call that also names a device keeps float64."""
    if args and args[0] is torch.float64 and _lacks_double(self):
        args = (torch.float32, *args[1:])
    elif not args and kwargs.get("dtype") is torch.float64 and "device" not in kwargs and _lacks_double(self):
        kwargs["dtype"] = torch.float32
    if named.EXIST and type(self) is Tensor and self.has_names():  # type: ignore[attr-defined]
        return named.move(original, self, *args, **kwargs)
    return original(self, *args, **kwargs)


@patch("get_tensor_metadata", torch._utils)
def _save_format(original: Patch, tensor: Tensor) -> dict[str, bool]:
    is_ours = tensor.device.type == "npu" and hasattr(tensor.untyped_storage(), "_npujax")
    return original(tensor) | (formats.saved_tag(tensor) if is_ours else {})


@patch("set_tensor_metadata", torch._utils)
def _load_format(original: Patch, tensor: Tensor, metadata: dict[str, bool]) -> None:
    original(tensor, metadata)
    if tensor.device.type == "npu":
        formats.restore_tag(tensor, metadata)


@patch("__call__", torch._TorchCompileInductorWrapper)
def _default_backend(original: Patch, self: Any, module: Any, inputs: Any, **kwargs: Any) -> Any:
    """Inductor cannot generate code for this device."""
    return (
        backend.backend(module, inputs)
        if backend.uses_npu(module)
        else original(self, module, inputs, **kwargs)
    )
