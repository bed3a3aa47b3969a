"""The ops of ATB, Ascend's transformer library."""

from typing import Any

import torch


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(torch.ops.atb, name):
        raise AttributeError(f"module 'torch_npu.atb' has no attribute {name!r}")
    return getattr(torch.ops.atb, name)
