"""Pointwise ops whose arguments are adapted or checked on their way to a lowering."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.dispatch import mutation
from npujax.dispatch.calls import evaluate
from npujax.dispatch.routes import handler
from npujax.lowering.aten.arithmetic import SIMPLE_EXPONENTS

aten = torch.ops.aten


@handler("floor_divide")
def floor_divide(op: OpOverload, self: Tensor, other: Any) -> Any:
    return evaluate(aten.div.Tensor_mode, (self, other), {"rounding_mode": "floor"})


@handler("rsub.Tensor")
def rsub(op: OpOverload, self: Tensor, other: Tensor, **alpha: Any) -> Any:
    return evaluate(aten.sub.Tensor, (other, self), alpha)


@handler("pow.Tensor_Scalar")
def power(op: OpOverload, self: Tensor, exponent: Any) -> Any:
    """An exponent that picks no algorithm becomes an operand, rounded to the result's dtype as on the CPU."""
    if exponent not in SIMPLE_EXPONENTS:
        dtype = torch.result_type(self, exponent)
        if dtype.is_floating_point or dtype.is_complex:
            operand = torch.tensor(exponent, dtype=dtype, device="cpu")
            return evaluate(aten.pow.Tensor_Tensor, (self, operand), {})
    return evaluate(op, (self, exponent), {})


def _write(op: OpOverload, out: Tensor, result: Any) -> Tensor:
    mutation.check_writable(op.name(), out)
    mutation.store(op.name(), [out], [result], resizing=True)
    return out


@handler("conj_physical.out", "conj_physical_")
def conj_physical(op: OpOverload, self: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Their functional form is a composite, so they do not follow from it as other ops' do."""
    return _write(op, self if out is None else out, evaluate(aten._conj_physical.default, (self,), {}))


@handler("complex", "complex.out", "polar", "polar.out")
def from_parts(op: OpOverload, first: Tensor, second: Tensor, *, out: Tensor | None = None) -> Any:
    """These two promote nothing."""
    if first.dtype not in (torch.float16, torch.float32, torch.float64) or second.dtype != first.dtype:
        raise RuntimeError(
            f"{op.name()}: Expected both inputs to be Half, Float or Double tensors of one type, but got "
            f"{first.dtype} and {second.dtype}"
        )
    if out is not None and out.dtype != first.dtype.to_complex():
        raise RuntimeError(f"{op.name()}: Expected {first.dtype.to_complex()} for 'out', but got {out.dtype}")
    result = evaluate(op.overloadpacket.default, (first, second), {})
    return result if out is None else _write(op, out, result)
