"""Reductions that read their result, or are another op under an old name."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.dispatch.calls import run
from npujax.dispatch.routes import handler
from npujax.dispatch.signature import mixed_devices


@handler("equal")
def equal(op: OpOverload, self: Tensor, other: Tensor) -> bool:
    if self.device.type != other.device.type:
        raise mixed_devices(op.name(), *(("other", other) if self.device.type == "npu" else ("self", self)))
    return self.shape == other.shape and bool(self.eq(other).all())


@handler("histc")
def histc(op: OpOverload, self: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """A range that comes from the data is read at the call, as on a card."""
    if min == max and self.numel() and self.is_floating_point():
        span = torch.stack(self.aminmax()).tolist()
        if not all(map(math.isfinite, span)):
            raise RuntimeError(f"histc: range of {span} is not finite")
    return run(op, self, bins, min, max)


@handler("_aminmax")
def aminmax(
    op: OpOverload, self: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return tuple(torch.aminmax(self, dim=dim, keepdim=keepdim))
