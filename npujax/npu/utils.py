"""`torch.npu.utils`."""

from __future__ import annotations

import re

from npujax import chips


def get_cann_version(module: str = "CANN") -> str:
    """The release of Ascend's software whose behaviour is modelled."""
    return chips.CANN_VERSION


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    ours, theirs = (
        [int(n) for n in re.findall(r"\d+", text)] for text in (get_cann_version(module), version)
    )
    return ours >= theirs
