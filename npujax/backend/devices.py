"""Which devices there are, which one is current, and whether this process may use them."""

from __future__ import annotations

import functools
import os
import re
import threading
from typing import Any

import torch

from npujax.backend import lifecycle
from npujax.graph import Trace
from npujax.runtime.recorder import recorder

TYPES = {"npu"}
"""The device types that name an npu. `transfer_to_npu` adds `cuda`."""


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
        lifecycle.switched.reach()


def init() -> None:
    """Start the device. The first npu tensor does so too."""
    lifecycle.initialized.reach()
    if in_bad_fork():
        recorder.lock.__enter__()


class _Forked:
    """Takes the place of the lock that every use of the device starts with."""

    def __enter__(self) -> None:
        raise RuntimeError(
            "Cannot re-initialize NPU in forked subprocess: the device was started in the parent. Keep npu "
            "tensors out of DataLoader workers, or use the 'spawn' start method"
        )

    def __exit__(self, *exception: object) -> None:
        pass


def after_fork() -> None:
    """Neither a card's runtime nor XLA's threads survive a fork."""
    if lifecycle.initialized.reached:
        recorder.lock, recorder.trace = _Forked(), Trace()


def in_bad_fork() -> bool:
    return type(recorder.lock) is _Forked
