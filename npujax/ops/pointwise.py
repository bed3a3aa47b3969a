"""Pointwise ops that are others under another name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.calls import evaluate
from npujax.dispatch.define import composite


@composite("floor_divide")
def floor_divide(op: OpOverload, self: Tensor, other: Any) -> Any:
    return evaluate(torch.ops.aten.div.Tensor_mode, (self, other), {"rounding_mode": "floor"})


@composite("rsub.Tensor")
def rsub(op: OpOverload, self: Tensor, other: Tensor, **alpha: Any) -> Any:
    return evaluate(torch.ops.aten.sub.Tensor, (other, self), alpha)
