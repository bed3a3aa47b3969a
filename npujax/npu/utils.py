"""`torch.npu.utils`: versions, and the two ways of noticing an overflow."""

from __future__ import annotations

import math
import re
import warnings

import torch
from torch import Tensor

from npujax.config import chips, settings
from npujax.runtime.recorder import recorder

_STATUS_LENGTH = 8


def get_cann_version(module: str = "CANN") -> str:
    """The release of Ascend's software whose behaviour is modelled."""
    return chips.CANN_VERSION


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    ours, theirs = (
        [int(n) for n in re.findall(r"\d+", text)] for text in (get_cann_version(module), version)
    )
    return ours >= theirs


def get_soc_version() -> int:
    return settings.current().chip.soc_version


def is_support_inf_nan() -> bool:
    return not settings.current().saturate


def overflow_flag(*, clear: bool) -> bool:
    return recorder.overflow_flag(clear=clear)


def get_npu_overflow_flag() -> bool:
    """Whether any op has saturated since the flag was last cleared."""
    if is_support_inf_nan():
        raise RuntimeError("There is no overflow flag in INF_NAN mode: use npu_check_overflow")
    return overflow_flag(clear=False)


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("There is no overflow flag in INF_NAN mode, so there is nothing to clear", stacklevel=2)
    else:
        overflow_flag(clear=True)


def npu_check_overflow(grad: Tensor | float) -> bool:
    """In INF_NAN mode, whether `grad` sums to inf or NaN. In saturation mode, the flag, which it clears."""
    if not is_support_inf_nan():
        return overflow_flag(clear=True)
    if not isinstance(grad, Tensor | float):
        raise RuntimeError(f"npu_check_overflow takes a tensor or a float, but got {type(grad).__name__}")
    return not math.isfinite(grad.detach().float().sum() if isinstance(grad, Tensor) else grad)


def npu_alloc_float_status(self: Tensor) -> Tensor:
    return torch.zeros(_STATUS_LENGTH, dtype=torch.float32, device=self.device)


def npu_get_float_status(self: Tensor, mode: int = 0) -> Tensor:
    status = npu_alloc_float_status(self)
    status[0] = overflow_flag(clear=False)
    return status


def npu_clear_float_status(self: Tensor, mode: int = 0) -> Tensor:
    overflow_flag(clear=True)
    return npu_alloc_float_status(self)
