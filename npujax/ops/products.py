"""The products whose arguments need adapting or checking before they reach a lowering."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.dispatch.calls import run
from npujax.dispatch.routes import borrow, handler

aten = torch.ops.aten

borrow("addr")


@handler("mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype")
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


@handler("addbmm_")
def addbmm_(op: OpOverload, self: Tensor, *batches: Tensor, **scales: Any) -> Tensor:
    """Alone among in-place ops, it resizes a `self` that broadcasts."""
    return aten.addbmm.out(self, *batches, **scales, out=self)


@handler("_grouped_mm")
def grouped_mm(
    op: OpOverload,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch's meta function has CUDA's limits on dtypes and strides, so the checks are made here."""

    def expect(condition: bool, what: str) -> None:
        if not condition:
            raise RuntimeError(f"{op.name()}: expected {what}, for sizes {list(a.shape)} and {list(b.shape)}")

    expect(
        {a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2], "2-D or 3-D factors with one inner size"
    )
    expect(a.is_floating_point() and a.dtype == b.dtype == (out_dtype or a.dtype), "one floating-point dtype")
    expect(bias is None, "no bias")
    expect((offs is None) == (a.ndim == b.ndim == 3), "offsets if and only if a factor is 2-D")
    expect(
        offs is None or (offs.ndim == 1 and offs.dtype in (torch.int32, torch.int64)), "1-D integer offsets"
    )
    groups = {len(x) for x in (a, b) if x.ndim == 3} | (set() if offs is None else {len(offs)})
    expect(len(groups) == 1, "one number of groups")
    return run(op, a, b, offs)
