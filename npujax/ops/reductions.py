"""Reductions that read their result, or are another op under an old name."""

from __future__ import annotations

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.define import composite, host
from npujax.dispatch.signature import mixed_devices


@host("equal")
def equal(op: OpOverload, self: Tensor, other: Tensor) -> bool:
    if self.device.type != other.device.type:
        raise mixed_devices(op.name(), *(("other", other) if self.device.type == "npu" else ("self", self)))
    return self.shape == other.shape and bool(self.eq(other).all())


@composite("_aminmax")
def aminmax(
    op: OpOverload, self: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return tuple(torch.aminmax(self, dim=dim, keepdim=keepdim))
