"""Which format a tensor gets: when it is allocated, when it is cast, and as the output of an op."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from npujax.formats.ids import INTERNAL, Format

Shape = tuple[int, ...]


def default_format(rank: int) -> Format:
    return Format.NCHW if rank == 4 else Format.NCDHW if rank == 5 else Format.ND


def _fits(format_: Format, rank: int) -> bool:
    if format_ is Format.NHWC:
        return rank == 4
    return rank >= 5 if INTERNAL.get(format_) is Format.NCDHW else True


def allocated_format(op: str, wanted: Format, shape: Shape) -> Format:
    """What a new tensor of this shape gets when `wanted` is asked for."""
    rank = len(shape)
    if rank == 0 or (shape == (1,) and INTERNAL.get(wanted) is Format.ND):
        return Format.ND
    if not _fits(wanted, rank):
        raise RuntimeError(f"{op}: shape {list(shape)} cannot convert to format {wanted}")
    if wanted is Format.FRACTAL_NZ and rank < 2:
        warnings.warn("FRACTAL_NZ needs at least two dimensions, so the tensor stays ND", stacklevel=1)
        return Format.ND
    if wanted in (Format.ND, Format.NCHW) or (wanted is Format.NCDHW and rank != 5):
        return Format.NCHW if rank == 4 else Format.ND
    return wanted


def cast_format(op: str, source: Format, wanted: Format, shape: Shape) -> Format:
    """What `npu_format_cast` gives."""
    if source is wanted or (source not in INTERNAL and wanted not in INTERNAL):
        return wanted
    if source in INTERNAL and wanted in INTERNAL and INTERNAL[source] is not INTERNAL[wanted]:
        raise RuntimeError(f"{op}: unsupported cast from {source} to {wanted}; cast to a base format between")
    return allocated_format(op, wanted, shape)


def output_format(
    shape: Shape, operands: Sequence[tuple[Format, Shape]], *, pointwise: bool, allow_internal: bool
) -> Format:
    """The format of an op's new output, given those of its tensor operands."""
    first = next((format_ for format_, operand_shape in operands if operand_shape), None)
    if pointwise and allow_internal and first in INTERNAL and _fits(first, len(shape)):
        return allocated_format("", first, shape) if len(shape) > 1 or first in _ANY_RANK else Format.ND
    return default_format(len(shape))


_ANY_RANK = (Format.NC1HWC0, Format.FRACTAL_Z)
