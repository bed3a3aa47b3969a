"""Reading and changing a tensor's storage format."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.device.geometry import contiguous, fills, geometry_of
from npujax.device.storage import read, storage_of, with_layout, wrap
from npujax.device.transfer import expect_npu
from npujax.formats import rules
from npujax.formats.ids import INTERNAL, Format, layout_of, parse
from npujax.runtime.stream import stream


def get_npu_format(input: Tensor) -> Format:
    """The format of the tensor's storage, which its views share."""
    expect_npu("get_npu_format", input)
    return storage_of(input).format


def _target(op: str, input: Tensor, acl_format: Any) -> Format:
    expect_npu(op, input)
    wanted = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else parse(op, acl_format)
    return rules.cast_format(op, get_npu_format(input), wanted, tuple(input.shape))


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Format) -> Tensor:
        with stream.lock:
            value = with_layout(read(input), layout_of(target))
            result = wrap(value, contiguous(input.dtype, input.shape), target)
            stream.step()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def npu_format_cast(input: Tensor, acl_format: int | Tensor) -> Tensor:
    """The same values in another format, given by its id or by a tensor that has it.

    Between base formats no data moves: the input is relabelled and returned, as on Ascend.
    """
    target = _target("npu_format_cast", input, acl_format)
    storage = storage_of(input)
    if target is storage.format or (target not in INTERNAL and storage.format not in INTERNAL):
        storage.format = target
        return input
    return _Cast.apply(input, target)


def npu_format_cast_(input: Tensor, acl_format: int | Tensor) -> Tensor:
    """Convert the tensor's whole storage, for all its views. Given a tensor, copy its values instead."""
    op = "npu_format_cast_"
    expect_npu(op, input)
    if isinstance(acl_format, Tensor):
        expect_npu(op, acl_format)
        return input.copy_(acl_format)
    with stream.lock:
        storage = storage_of(input)
        held = geometry_of(input) if fills(geometry_of(input), storage.nbytes) else storage.geometry
        storage.recast(held, rules.cast_format(op, storage.format, parse(op, acl_format), tuple(held[1])))
        stream.step()
    return input
