"""Which format a tensor gets: when it is allocated, when it is cast, and as the output of an op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npujax.config.notices import warn_once
from npujax.config.settings import Settings
from npujax.formats.ids import INTERNAL, Format
from npujax.formats.packing import physical
from npujax.graph import Type

Shape = tuple[int, ...]


def default_format(rank: int) -> Format:
    return Format.NCHW if rank == 4 else Format.NCDHW if rank == 5 else Format.ND


def _fits(format_: Format, rank: int) -> bool:
    if format_ is Format.NHWC:
        return rank == 4
    return rank >= 5 if INTERNAL.get(format_) is Format.NCDHW else True


def allocated_format(op: str, wanted: Format, shape: Shape, *, allow_internal: bool = True) -> Format:
    """What a new tensor of this shape gets when `wanted` is asked for."""
    rank = len(shape)
    if wanted in INTERNAL and not allow_internal:
        warn_once("torch.npu.config.allow_internal_format is off, so results get base formats")
        wanted = INTERNAL[wanted]
    if rank == 0 or (shape == (1,) and INTERNAL.get(wanted) is Format.ND):
        return Format.ND
    if not _fits(wanted, rank):
        raise RuntimeError(f"{op}: shape {list(shape)} cannot convert to format {wanted}")
    if wanted is Format.FRACTAL_NZ and rank < 2:
        warn_once("FRACTAL_NZ needs at least two dimensions, so the tensor stays ND")
        return Format.ND
    if wanted in (Format.ND, Format.NCHW) or (wanted is Format.NCDHW and rank != 5):
        return Format.NCHW if rank == 4 else Format.ND
    return wanted


def cast_format(op: str, source: Format, wanted: Format, shape: Shape, settings: Settings) -> Format:
    """What `npu_format_cast` gives."""
    if source is wanted or (source not in INTERNAL and wanted not in INTERNAL):
        return wanted
    if source in INTERNAL and wanted in INTERNAL and INTERNAL[source] is not INTERNAL[wanted]:
        raise RuntimeError(f"{op}: unsupported cast from {source} to {wanted}; cast to a base format between")
    # The newer chips cast with a kernel that does not read the flag.
    allowed = settings.allow_internal_format or settings.chip.aclop != "default"
    return allocated_format(op, wanted, shape, allow_internal=allowed)


class Operand(NamedTuple):
    shape: Shape
    format: Format
    stored: Type
    """The type of its storage's value."""
    contiguous: bool


Rule = Callable[[Type, Sequence[Operand], Settings], Format | None]


def _follow(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    return next((operand.format for operand in operands if operand.shape), None)


def _follow_if_alike(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    """For ops with further outputs, such as statistics, which stay in base formats."""
    return operands[0].format if result.ndim == len(operands[0].shape) else None


def _convolution(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    if result.ndim == 5:
        return Format.NDC1HWC0
    return Format.NC1HWC0 if result.ndim == 4 and result.dtype == np.float16 else Format.NCHW


def _matmul(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    return Format.FRACTAL_NZ if result.dtype == np.float16 and not settings.matmul_nd else Format.ND


def _cat(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    ragged = any(len(operand.shape) == 4 and operand.shape[1] % 16 for operand in operands)
    return INTERNAL.get(operands[0].format) if ragged else operands[0].format


def _clone(result: Type, operands: Sequence[Operand], settings: Settings) -> Format | None:
    (x,) = operands
    if x.format is Format.FRACTAL_NZ:
        kept = x.shape[-2:] == x.stored.shape[-2:]
    else:
        kept = (
            x.shape == x.stored.shape and len(x.shape) >= 2 and physical(x.stored).size == math.prod(x.shape)
        )
    return x.format if kept and x.contiguous and x.format in INTERNAL else None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("_softmax", "_log_softmax", "avg_pool2d", "_adaptive_avg_pool2d"), _follow),
    **dict.fromkeys(("native_batch_norm", "max_pool2d_with_indices"), _follow_if_alike),
    **dict.fromkeys(("mm", "bmm"), _matmul),
    "convolution": _convolution,
    "max_pool3d_with_indices": lambda *_: Format.NDC1HWC0,
    "sum": lambda *_: Format.ND,
    "cat": _cat,
    "clone": _clone,
    "empty_like": lambda _, operands, __: operands[0].format if operands[0].format in INTERNAL else None,
}


_KEEP_NZ = ("npu_convert_weight_to_int4pack", "npu_quantize")
"""Ops that prepare weights, and keep FRACTAL_NZ whatever the flag says."""


def requested_format(
    op: str, result: Type, operands: Sequence[Operand], settings: Settings, *, pointwise: bool
) -> Format | None:
    """The format that an op's kernel asks for. None: the default, as for all aclnn kernels."""
    aclop = settings.jit_compile or any(operand.format in INTERNAL for operand in operands)
    if op == "convolution" and result.ndim < 5:
        aclop |= settings.allow_internal_format
    rule = _RULES.get(op, _follow if pointwise else None)
    if not aclop or settings.chip.aclop == "absent" or rule is None or not operands:
        return None
    wanted = rule(result, operands, settings)
    return wanted if wanted is not None and _fits(wanted, result.ndim) else None


def output_format(
    op: str, result: Type, operands: Sequence[Operand], settings: Settings, *, pointwise: bool = False
) -> Format:
    """The format of an op's new output."""
    if op in _KEEP_NZ and operands and operands[0].format is Format.FRACTAL_NZ:
        return allocated_format(op, Format.FRACTAL_NZ, result.shape)
    wanted = requested_format(op, result, operands, settings, pointwise=pointwise)
    if wanted is None or (result.dtype == np.float64 and wanted in INTERNAL):
        return default_format(result.ndim)
    forced = _RULES.get(op) is _matmul
    return allocated_format(op, wanted, result.shape, allow_internal=forced or settings.allow_internal_format)
