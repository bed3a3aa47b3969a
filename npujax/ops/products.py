"""Forms of the matrix products that are made of the plain ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.define import composite

aten = torch.ops.aten


@composite("mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype")
def with_out_dtype(op: OpOverload, *args: Any, **scales: Any) -> Tensor:
    """Half products are computed in fp32 anyway, so widening the factors only spares the last rounding."""
    *addend, a, b, dtype = args
    widens = dtype is torch.float32 and a.dtype in (torch.float16, torch.bfloat16)
    if a.dtype != b.dtype or any(x.dtype not in (a.dtype, dtype) for x in addend):
        raise RuntimeError(
            f"{op.name()}: expected inputs of one dtype, but got {[x.dtype for x in args[:-1]]}"
        )
    if dtype != a.dtype and not widens:
        raise RuntimeError(
            f"{op.name()}: out_dtype must be {a.dtype}, or float32 for half inputs, not {dtype}"
        )
    return op.overloadpacket.default(*(x.to(dtype) for x in (*addend, a, b)), **scales)


@composite("addbmm_")
def addbmm_(op: OpOverload, self: Tensor, *batches: Tensor, **scales: Any) -> Tensor:
    """Alone among in-place ops, it resizes a `self` that broadcasts."""
    return aten.addbmm.out(self, *batches, **scales, out=self)
