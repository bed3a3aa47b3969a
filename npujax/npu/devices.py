"""Which devices there are, and which one is current."""

from __future__ import annotations

import functools
import importlib
import os
import re
import threading
from dataclasses import dataclass
from typing import Any

import torch

from npujax import settings
from npujax.device import bootstrap


def is_available() -> bool:
    return device_count() > 0


def init() -> None:
    """Load JAX and the kernels. The first npu tensor does so too."""
    bootstrap.load()


def is_initialized() -> bool:
    return bootstrap.is_loaded()


@functools.cache
def device_count() -> int:
    """As many as `ASCEND_RT_VISIBLE_DEVICES` lists, else one for each local rank of `torchrun`, else one."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not re.fullmatch(r"|-1|\d+(,\d+)*", visible := visible.replace(" ", "")):
        raise ValueError(
            f"ASCEND_RT_VISIBLE_DEVICES must list device numbers, as in 0,1, but got {visible!r}"
        )
    return 0 if visible in ("", "-1") else len(set(visible.split(",")))


class _Current(threading.local):
    index = 0


_current = _Current()


def current_device() -> int:
    return _current.index


def index_of(device: Any) -> int:
    """The index that an int, a string or a `torch.device` names. None is the current device."""
    if isinstance(device, str | torch.device):
        if torch.device(device).type != "npu":
            raise ValueError(f"Expected an npu device, but got: {device}")
        device = torch.device(device).index
    if device is None:
        device = current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected an npu device or its index, but got: {device!r}")
    if not 0 <= device < device_count():
        raise RuntimeError(f"Invalid device index npu:{device}: the number of devices is {device_count()}")
    return device


def set_device(device: Any) -> None:
    """Select the device that a plain "npu" means in this thread. A negative index changes nothing."""
    if not isinstance(device, int) or device >= 0:
        _current.index = index_of(device)
    if _current.index:
        importlib.import_module("npujax.device.current").install()


class device:
    """Makes a device current for a `with` block. A negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = device if isinstance(device, int) and device < 0 else index_of(device)

    def __enter__(self) -> None:
        self._before = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._before)


def get_device_name(device_name: Any = None) -> str:
    index_of(device_name)
    return settings.current().chip.name


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int


def get_device_properties(device_name: Any = None) -> DeviceProperties:
    index_of(device_name)
    chip = settings.current().chip
    return DeviceProperties(chip.name, chip.memory, chip.cube_cores, chip.vector_cores, chip.vector_cores)


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return settings.current().chip.bf16


def synchronize(device: Any = None) -> None:
    """Run what is pending, wait for it, and raise its first error."""
    index_of(device)
    if is_initialized():
        from npujax.runtime.stream import stream

        stream.synchronize()
