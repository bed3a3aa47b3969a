"""In-place and `out=` forms: the functional op, then a checked write."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.backend import private
from npujax.config import settings
from npujax.dispatch.plan import Result
from npujax.dispatch.signature import Operator, mixed_devices
from npujax.formats import rules
from npujax.formats.ids import INTERNAL, layout_of
from npujax.formats.rules import default_format
from npujax.tensor import formats
from npujax.tensor.geometry import Geometry, contiguous, extent, fills, flat, geometry_of, memory_order
from npujax.tensor.storage import read, storage_of, type_of, write

_TRUTHS = ("aten::all", "aten::any")
"""For a uint8 input these give uint8, yet take a bool `out`."""


def resize(tensor: Tensor, geometry: Geometry) -> None:
    """Give a tensor new sizes and strides. Its storage grows if it has to, and keeps its content."""
    storage, untyped, offset = storage_of(tensor), tensor.untyped_storage(), int(tensor.storage_offset())
    needed = extent(geometry) and offset * tensor.itemsize + extent(geometry)
    nbytes = max(needed, storage.nbytes)
    if fills(geometry, nbytes):
        storage.recast(geometry, default_format(len(geometry[1])))
    elif nbytes > storage.nbytes:
        storage.recast(flat(tensor.dtype, nbytes), default_format(1))
    elif storage.format in INTERNAL:
        storage.recast(storage.geometry, INTERNAL[storage.format])
    private.set_storage(
        tensor, storage.untyped() if needed > untyped.nbytes() else untyped, offset, *geometry[1:]
    )


def check_writable(op: str, target: Tensor) -> None:
    stride = target.stride()
    if 0 in stride and target.numel() and any(n > 1 and not step for n, step in zip(target.shape, stride)):
        raise RuntimeError(
            f"{op}: unsupported operation: more than one element of the written-to tensor refers to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


def check_overlap(op: str, target: Tensor, sources: Iterable[Any], *, allow_same: bool = True) -> None:
    """Refuse the overlaps that torch refuses, though they could do no harm here: on a card they would."""
    storage = target.untyped_storage()
    for source in sources:
        if not isinstance(source, Tensor) or (source is target and allow_same):
            continue
        if source.untyped_storage() is not storage or not (source.numel() and target.numel()):
            continue
        if any(memory_order(geometry_of(x)) is None for x in (source, target)):
            continue
        a, b = ((x.data_ptr(), x.data_ptr() + x.nbytes) for x in (source, target))
        if not (allow_same and a == b and source.stride() == target.stride()) and a[0] < b[1] and b[0] < a[1]:
            raise RuntimeError(
                f"{op}: unsupported operation: some elements of the input tensor and the written-to tensor "
                "refer to a single memory location. Please clone() the tensor before performing the operation."
            )


def recast_out(op: Operator, target: Tensor, result: Result | Tensor, inputs: Sequence[Tensor]) -> None:
    """Ascend's older kernels convert `out` to the format that they would have given a new tensor."""
    storage, current = storage_of(target), settings.current()
    operands = [formats.operand(x) for x in inputs if not x.is_cpu]
    if storage.format in INTERNAL:  # That alone sends the op to the older kernels.
        current = dataclasses.replace(current, jit_compile=True)
    wanted = rules.requested_format(
        op.base, type_of(_geometry(result)), operands, current, pointwise=op.pointwise
    )
    if (
        wanted is None
        or layout_of(wanted) is layout_of(storage.format)
        or geometry_of(target) != storage.geometry
    ):
        return
    format_ = rules.allocated_format(
        op.name, wanted, tuple(target.shape), allow_internal=current.allow_internal_format
    )
    if layout_of(format_) is not layout_of(storage.format) and any(x is target for x in inputs):
        raise RuntimeError(
            f"{op.name}: can not cast out from {storage.format} to {format_}, since it is also an input"
        )
    storage.recast(storage.geometry, format_)


def _cpp_name(dtype: torch.dtype) -> str:
    """`Float`, `Long`: what torch's own messages say, which tests match."""
    return torch.empty(0, dtype=dtype, device="meta").type().rpartition(".")[2].removesuffix("Tensor")


def _geometry(result: Result | Tensor) -> Geometry:
    return result.geometry if isinstance(result, Result) else geometry_of(result)


def store(
    op: str,
    targets: Sequence[Tensor],
    results: Sequence[Result | Tensor],
    *,
    resizing: bool,
    before_write: Callable[[Tensor, Result | Tensor], None] | None = None,
) -> None:
    """Write each result to its target. All are checked first, so that a refused call changes nothing."""
    for target, result in zip(targets, results, strict=True):
        dtype, shape, _ = _geometry(result)
        if not hasattr(target.untyped_storage(), "_npujax"):
            raise mixed_devices(op, "out" if resizing else "self", target)
        if (
            dtype is not target.dtype
            and not torch.can_cast(dtype, target.dtype)
            and not op.startswith(_TRUTHS)
        ):
            raise RuntimeError(
                f"{op}: result type {_cpp_name(dtype)} can't be cast to the desired output type "
                f"{_cpp_name(target.dtype)}"
            )
        if shape != target.shape and not resizing:
            raise RuntimeError(
                f"{op}: output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}"
            )
    values = [result.value if isinstance(result, Result) else read(result) for result in results]
    for target, result, value in zip(targets, results, values):
        geometry = _geometry(result)
        if geometry[1] != target.shape:
            if target.numel():
                warnings.warn(
                    f"An output with one or more elements was resized since it had shape {list(target.shape)}, "
                    f"which does not match the required output shape {list(geometry[1])}.",
                    stacklevel=1,
                )
            dense = memory_order(geometry) is not None
            resize(target, (target.dtype, *geometry[1:]) if dense else contiguous(target.dtype, geometry[1]))
        if before_write is not None:
            before_write(target, result)
        write(target, value)
