"""`torch.ops.npu` before anything has run: the first look-up of an op loads the definitions."""

from __future__ import annotations

from typing import Any

import torch


class _Namespace(type(torch.ops.aten)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            torch.npu.init()  # type: ignore[attr-defined]
        return super().__getattr__(name)


def install() -> None:
    torch.ops.npu.__class__ = torch.ops.atb.__class__ = _Namespace
