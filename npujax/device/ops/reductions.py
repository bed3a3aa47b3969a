"""Reductions that read their result, or are another op under an old name."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.device.routes import handler
from npujax.device.signature import mixed_devices


@handler("equal")
def equal(op: OpOverload, self: Tensor, other: Tensor) -> bool:
    if self.device.type != other.device.type:
        raise mixed_devices(op.name(), *(("other", other) if self.device.type == "npu" else ("self", self)))
    return self.shape == other.shape and bool(self.eq(other).all())


@handler("_aminmax")
def aminmax(
    op: OpOverload, self: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return tuple(torch.aminmax(self, dim=dim, keepdim=keepdim))
