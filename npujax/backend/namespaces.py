"""`torch.ops.npu` before anything has run: the first look-up of an op loads the definitions."""

from __future__ import annotations

import sys
from typing import Any

import torch

_DEFINING = ("npujax.dispatch.kernels", "npujax.ops", "npujax.tensor.formats")
"""Defining an op looks it up first, so a miss while one of these is imported must not import the rest."""


def _is_importing(name: str) -> bool:
    return name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False)


class _Namespace(type(torch.ops.aten)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        if not (name.startswith("__") or any(map(_is_importing, _DEFINING))):
            torch.npu.init()  # type: ignore[attr-defined]
        return super().__getattr__(name)


def install() -> None:
    torch.ops.npu.__class__ = torch.ops.atb.__class__ = _Namespace
