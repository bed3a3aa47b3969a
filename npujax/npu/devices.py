"""Which devices there are, and which one is current."""

from __future__ import annotations

import functools
import importlib
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import NAMESPACE_OID, UUID, uuid5

import torch

from npujax.backend import bootstrap
from npujax.config import settings

TYPES = {"npu"}
"""The device types that name an npu. `transfer_to_npu` adds `cuda`."""
before_synchronize: list[Callable[[], None]] = []
"""For work that is under way outside the stream, such as collectives."""


def is_available() -> bool:
    return device_count() > 0


def init() -> None:
    """Load JAX and the kernels. The first npu tensor does so too."""
    bootstrap.load()


def is_initialized() -> bool:
    return bootstrap.is_loaded()


def device_count() -> int:
    return _count()


device_count._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _count() -> int:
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
        if torch.device(device).type not in TYPES:
            raise ValueError(f"Expected an npu device, but got: {device}")
        device = torch.device(device).index
    if device is None:
        device = current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected an npu device or its index, but got: {device!r}")
    if not 0 <= device < device_count():
        raise RuntimeError(f"Invalid device index npu:{device}: the number of devices is {device_count()}")
    return device


def select(device: Any) -> None:
    """`set_device` that does not start the device. torch's own code selects devices in CPU programs too."""
    if not isinstance(device, int) or device >= 0:
        _current.index = index_of(device)
    if _current.index:
        importlib.import_module("npujax.patches.current").install()


def set_device(device: Any) -> None:
    """Select the device that a plain "npu" means in this thread. A negative index changes nothing."""
    select(device)
    init()


class device:
    """Makes a device current for a `with` block. A negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = device if isinstance(device, int) and device < 0 else index_of(device)

    def __enter__(self) -> None:
        self._before = current_device()
        select(self.idx)

    def __exit__(self, *exception: object) -> None:
        select(self._before)


class device_of(device):
    """Makes a tensor's or a storage's device current, if that is an npu."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def can_device_access_peer(device_id: Any, peer_device_id: Any) -> bool:
    return index_of(device_id) != index_of(peer_device_id)


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """An npu has none. `TORCH_NPU_DEVICE_CAPABILITY` gives one to code that insists."""
    text = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    if not text:
        return None
    if (match := re.fullmatch(r"(\d+)\.(\d+)", text)) is None:
        raise ValueError(f"TORCH_NPU_DEVICE_CAPABILITY must be like 8.0, but got {text!r}")
    return int(match[1]), int(match[2])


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
    uuid: UUID


def get_device_properties(device_name: Any = None) -> DeviceProperties:
    chip = settings.current().chip
    uuid = uuid5(NAMESPACE_OID, f"{chip.name}:{index_of(device_name)}")
    return DeviceProperties(
        chip.name, chip.memory, chip.cube_cores, chip.vector_cores, chip.vector_cores, uuid
    )


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return settings.current().chip.bf16


def synchronize(device: Any = None) -> None:
    """Run what is pending, wait for it, and raise its first error."""
    index_of(device)
    for finish in before_synchronize:
        finish()
    if is_initialized():
        from npujax.runtime.stream import stream

        stream.synchronize()
