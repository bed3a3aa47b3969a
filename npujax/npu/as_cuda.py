"""`torch_npu.contrib.transfer_to_npu`: whatever a program asks of CUDA, the npu answers."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._device import DeviceContext, _device_constructors

from npujax import npu
from npujax.backend.patching import Patch, PatchSet
from npujax.npu import devices, profiler

patch = PatchSet()


def _translated(x: Any) -> Any:
    """A device, a tensor type's name or a list of backends, as in `cpu:gloo,cuda:nccl`."""
    if isinstance(x, torch.device):
        return torch.device("npu", x.index) if x.type == "cuda" else x
    if isinstance(x, str):
        return x.replace("cuda", "npu").replace("nccl", "hccl") if re.search("cuda|nccl", x) else x
    return x


_KEYWORDS = ("device", "device_type", "device_id", "output_device", "backend", "dtype")


def _translate_keywords(original: Patch, /, *args: Any, **kwargs: Any) -> Any:
    for name in _KEYWORDS:
        if name in kwargs:
            kwargs[name] = _translated(kwargs[name])
    if kwargs.get("device_ids"):
        kwargs["device_ids"] = [_translated(device) for device in kwargs["device_ids"]]
    return original(*args, **kwargs)


def _translate_all(original: Patch, /, *args: Any, **kwargs: Any) -> Any:
    return _translate_keywords(original, *[_translated(x) for x in args], **kwargs)


def _take_over(owner: Any, names: str, how: Patch = _translate_all) -> None:
    for name in names.split():
        patch(name, owner)(how)


def _redirect_devices() -> None:
    factories = {fn.__name__ for fn in _device_constructors() if getattr(torch, fn.__name__, None) == fn}
    factories |= {name for name in dir(torch) if name.endswith("_like") and not name.startswith("_")}
    _take_over(torch, " ".join(factories | {"normal"}), _translate_keywords)
    _take_over(torch.fft, "fftfreq rfftfreq", _translate_keywords)
    _take_over(torch, "set_default_device is_autocast_enabled get_autocast_dtype")
    _take_over(Tensor, "to type new_empty new_empty_strided new_full new_ones new_tensor new_zeros")
    _take_over(torch.amp, "custom_fwd custom_bwd", _translate_keywords)
    _take_over(torch.serialization, "default_restore_location")
    _take_over(torch.UntypedStorage, "__new__", _translate_keywords)
    for cls in (torch.autocast, DeviceContext):
        _take_over(cls, "__init__")
    devices.TYPES.add("cuda")
    Tensor.cuda = Tensor.npu  # type: ignore[attr-defined, method-assign]
    Tensor.is_cuda = Tensor.is_npu  # type: ignore[attr-defined]
    torch.nn.Module.cuda = torch.nn.Module.npu  # type: ignore[attr-defined, method-assign]


@patch("__init__", torch.amp.GradScaler)
def _scaler(original: Patch, self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
    original(self, _translated(device), *args, **kwargs)


def _redirect_modules() -> None:
    kept = (
        "amp",
        "random",
        "memory",
        "graphs",
        "streams",
        "utils",
    )  # Modules that torch itself reaches into.
    for name in dir(npu):
        if not name.startswith("_") and name not in kept:
            setattr(torch.cuda, name, getattr(npu, name))
    for module in ("amp", "random", "memory"):
        ours, theirs = getattr(npu, module), getattr(torch.cuda, module)
        for name in set(theirs.__all__) & set(dir(ours)):
            setattr(theirs, name, getattr(ours, name))
    renamed = {"CUDAGraph": npu.NPUGraph, "DoubleTensor": npu.FloatTensor}  # type: ignore[attr-defined]
    vars(torch.cuda).update(renamed, default_generators=npu.default_generators)
    vars(torch.cuda.nvtx).update(
        mark=npu.mstx.mark, range_push=npu.mstx.range_push, range_pop=npu.mstx.range_pop
    )
    vars(torch.profiler).update(
        profile=profiler.profile, tensorboard_trace_handler=profiler.tensorboard_trace_handler
    )


def _redirect_distributed() -> None:
    _take_over(dist, "init_process_group new_group init_device_mesh")
    _take_over(dist.device_mesh, "init_device_mesh")
    _take_over(dist.device_mesh.DeviceMesh, "__init__")
    _take_over(torch.nn.parallel.DistributedDataParallel, "__init__", _translate_keywords)
    dist.is_nccl_available = dist.is_available


def _leave_unscripted(original: Patch, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Scripted code would not see these patches."""
    return obj


@functools.cache
def install() -> None:
    _redirect_devices()
    _redirect_modules()
    if dist.is_available():
        _redirect_distributed()
    if hasattr(torch.jit, "script"):  # torch 2.16 has none.
        patch("script", torch.jit)(_leave_unscripted)
        warnings.warn(
            "transfer_to_npu has turned torch.jit.script off, as on Ascend", RuntimeWarning, stacklevel=2
        )
    patch.apply()
