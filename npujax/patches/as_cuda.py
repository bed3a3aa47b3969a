"""`torch_npu.contrib.transfer_to_npu`: whatever a program asks of CUDA, the npu answers."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch

from npujax import npu
from npujax.backend import devices, private
from npujax.npu import profiler
from npujax.patches.patching import Original, around

FACTORIES = {
    *(fn.__name__ for fn in private.factories() if getattr(torch, fn.__name__, None) == fn),
    *(name for name in dir(torch) if name.endswith("_like") and not name.startswith("_")),
    "normal",
}
_KEPT = ("amp", "random", "memory", "graphs", "streams", "utils")  # Modules that torch itself reaches into.
_RENAMED = {"CUDAGraph": "NPUGraph", "DoubleTensor": "FloatTensor", "cuda": "npu", "is_cuda": "is_npu"}
_MODULES: dict[Any, Any] = {
    torch.cuda: npu,
    torch.cuda.amp: npu.amp,
    torch.cuda.random: npu.random,
    torch.cuda.memory: npu.memory,
    torch.cuda.nvtx: npu.mstx,
    torch.profiler: profiler,
}

COUNTERPARTS: dict[str, Any] = {
    "torch.cuda": [
        *(name for name in dir(npu) if not name.startswith("_") and name not in _KEPT),
        *("CUDAGraph", "DoubleTensor", "default_generators"),
    ],
    **{
        f"torch.cuda.{name}": set(getattr(torch.cuda, name).__all__) & set(dir(getattr(npu, name)))
        for name in ("amp", "random", "memory")
    },
    "torch.cuda.nvtx": "mark range_push range_pop",
    "torch.profiler": "profile tensorboard_trace_handler",
    "torch.Tensor": "cuda is_cuda",
    "torch.nn.Module": "cuda",
}


def counterpart(owner: Any, name: str) -> Any:
    devices.TYPES.add("cuda")
    return getattr(_MODULES.get(owner, owner), _RENAMED.get(name, name))


def _translated(x: Any) -> Any:
    """A device, a tensor type's name or a list of backends, as in `cpu:gloo,cuda:nccl`."""
    if isinstance(x, torch.device):
        return torch.device("npu", x.index) if x.type == "cuda" else x
    if isinstance(x, str):
        return x.replace("cuda", "npu").replace("nccl", "hccl") if re.search("cuda|nccl", x) else x
    return x


_KEYWORDS = ("device", "device_type", "device_id", "output_device", "backend", "dtype")


def translate_keywords(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    for name in _KEYWORDS:
        if name in kwargs:
            kwargs[name] = _translated(kwargs[name])
    if kwargs.get("device_ids"):
        kwargs["device_ids"] = [_translated(device) for device in kwargs["device_ids"]]
    return original(*args, **kwargs)


def translate_all(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    return translate_keywords(original, *[_translated(x) for x in args], **kwargs)


def unscripted(owner: Any, name: str) -> Any:
    warnings.warn(
        "transfer_to_npu has turned torch.jit.script off, as on Ascend", RuntimeWarning, stacklevel=1
    )
    return lambda obj, *args, **kwargs: obj


def scaler(original: Original, self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
    original(self, _translated(device), *args, **kwargs)


def translating_class(owner: Any, name: str) -> Any:
    """For the stand-ins of `machinery.generic_class`, each of which has a metaclass of its own."""
    meta: Any = type(getattr(owner, name))
    meta.__call__ = around(translate_all)(meta, "__call__")
    return getattr(owner, name)
