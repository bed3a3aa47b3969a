"""Making a plain "npu" mean the current device.

torch's C++ asks the device guard which that is, and a Python device's guard always says 0. These patches are
applied only once a program selects another.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from npujax.backend import bootstrap, private
from npujax.backend.patching import Patch, PatchSet
from npujax.npu import devices

patch = PatchSet()


@functools.cache
def install() -> None:
    bootstrap.load()
    private.note_factories()
    patch.apply()


def _resolved(x: Any) -> Any:
    plain = isinstance(x, str | torch.device) and str(x) == "npu"
    return torch.device("npu", devices.current_device()) if plain else x


def _with_index(original: Patch, first: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _resolved(kwargs["device"])
    return original(first, *map(_resolved, args), **kwargs)


for _name in ("to", "new_tensor"):
    patch(_name, torch.Tensor)(_with_index)


def _factory_with_index(original: Patch, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    return (
        original(*args, **kwargs) if device is None else original(*args, device=_resolved(device), **kwargs)
    )


for _name in ("tensor", "as_tensor", "asarray"):
    patch(_name, torch)(_factory_with_index)
