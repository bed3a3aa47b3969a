"""Rearranging ops that are made of others.

The `*_copy`, `*_scatter` and view-backward ops need nothing here. torch makes them of views and `copy_`, and
the offset of a view is a run-time argument.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.backend import private
from npujax.backend.private import OpOverload
from npujax.dispatch.calls import evaluate
from npujax.dispatch.define import composite


@composite("channel_shuffle")
def channel_shuffle(op: OpOverload, self: Tensor, groups: int) -> Tensor:
    return private.torch_decomposition(op)(self, groups)


@composite("narrow_copy")
def narrow_copy(op: OpOverload, self: Tensor, dim: int, start: int, length: int) -> Tensor:
    if dim >= self.ndim:  # Unlike `narrow`, the CPU's kernel does not call this an IndexError.
        raise RuntimeError(f"{op.name()}: a tensor of size {list(self.shape)} has no dimension {dim}")
    return self.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@composite("_assert_async")
def assert_async(
    op: OpOverload, self: Tensor, message: str = "Expected Tensor with single nonzero value"
) -> None:
    evaluate("npujax::assert_async", (self, message), {})


@composite("_functional_assert_async")
def functional_assert_async(op: OpOverload, self: Tensor, message: str, token: Tensor) -> Any:
    assert_async(op, self, message)
    return token.clone()
