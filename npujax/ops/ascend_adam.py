"""Ascend's Adam steps take their state as `out=(var, m, v)`, which `torch.ops` cannot parse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _step(name: str) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    def step(*args: Any, out: Sequence[Tensor] = (), **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        if len(out) != 3:
            raise RuntimeError(f"{name} updates its state in place, and needs out=(var, m, v)")
        return getattr(torch.ops.npu, name).out(*args, **kwargs, var=out[0], m=out[1], v=out[2])

    step.__name__ = step.__qualname__ = name
    return step


npu_apply_adam = _step("npu_apply_adam")
npu_apply_adam_w = _step("npu_apply_adam_w")
npu_bert_apply_adam = _step("npu_bert_apply_adam")
