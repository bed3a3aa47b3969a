"""The other spellings of batch norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.calls import run
from npujax.dispatch.define import composite

aten = torch.ops.aten


@composite("_native_batch_norm_legit.default", forms=("_native_batch_norm_legit.out",))
def batch_norm(op: OpOverload, *args: Any) -> Any:
    return run(aten.native_batch_norm.default, *args)


@composite("_native_batch_norm_legit.no_stats")
def untracked(op: OpOverload, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return batch_norm(op, x, weight, bias, None, None, *options)


@composite("_native_batch_norm_legit_no_training")
def inference(op: OpOverload, *args: Any) -> Any:
    return batch_norm(op, *args[:5], False, *args[5:])


@composite("_batch_norm_with_update", forms=("_batch_norm_with_update.out",))
@composite("_batch_norm_no_update")
def with_reserve(op: OpOverload, *args: Any) -> Any:
    return *batch_norm(op, *args[:5], op._schema.is_mutable, *args[5:]), args[0].new_empty(
        0, dtype=torch.uint8
    )


@composite("batch_norm_backward")
def backward(op: OpOverload, *args: Any) -> Any:
    return run(aten.native_batch_norm_backward.default, *args[:10])
