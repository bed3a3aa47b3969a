"""What comes before a write to a tensor: giving it its size, and torch's checks for overlap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from npujax.backend import private
from npujax.formats.ids import INTERNAL
from npujax.formats.rules import default_format
from npujax.tensor.geometry import Geometry, extent, fills, flat, geometry_of, memory_order
from npujax.tensor.storage import storage_of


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
