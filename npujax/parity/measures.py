"""How far one tensor is from another, and how far each precision may take it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP16_MAX = 65504.0
_CHUNK = 1 << 17
"""Statistics are summed over pieces of this many elements, so they need no memory to speak of."""


class Precision(NamedTuple):
    name: str
    eps: float
    op_limit: float
    """For the `error` of one op, given identical inputs."""
    run_limit: float
    """For the `l2` of a program's output."""


def _narrow(name: str, eps: float, roundings: int) -> Precision:
    return Precision(name, eps, roundings * eps, min(max(0.05, 18 * eps), 0.5))


EXACT = Precision("exact", 0.0, 0.0, 0.0)
FLOAT32 = Precision("float32", 2.0**-23, 1e-4, 1e-3)
FLOAT64 = Precision("float64", 2.0**-52, 1e-9, 1e-7)
FP16_CUBE = _narrow("float16 cube", 2.0**-10, 4)


def hf32(bits: int) -> Precision:
    return _narrow("HF32", 2.0**-bits, 4)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def precision_of(dtype: torch.dtype) -> Precision:
    if is_narrow(dtype):
        return _narrow(dtype_name(dtype), torch.finfo(dtype).eps, 2)
    return EXACT if not is_inexact(dtype) else FLOAT64 if dtype.to_real() is torch.float64 else FLOAT32


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda p: p.op_limit, default=EXACT)


def widened(x: Tensor) -> Tensor:
    return x.float() if is_narrow(x.dtype) else x


def real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else widened(x)


@dataclass(frozen=True, slots=True)
class Measures:
    error: float = 0.0
    """The largest difference, relative to its reference or to the reference's RMS, whichever is larger."""
    l2: float = 0.0
    """The norm of the difference over that of the reference."""
    cosine: float = 1.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    within_1_1000: float = 1.0
    within_5_1000: float = 1.0
    ulps: float = 0.0
    """The largest difference, in units of the last place at the magnitude that `error` divides by."""
    nonfinite: int = 0
    """Elements that are inf or NaN on one side only. They make `error` and `l2` inf, and `cosine` NaN."""


EQUAL = Measures()
UNRELATED = Measures(math.inf, math.inf, 0.0, math.inf, math.inf, 0.0, 0.0, math.inf)


def _pieces(actual: Tensor, expected: Tensor, lowest: float) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The elements that can be subtracted, and the number of those that cannot and do not agree."""
    for a, e in zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK)):
        a, e = real(a).double().flatten(), real(e).double().flatten()
        if math.isfinite((a + e).sum()) and e.min() > lowest:
            yield a, e, 0
            continue
        masked = (a <= lowest) & (e <= lowest)
        finite = a.isfinite() & e.isfinite() & ~masked
        agree = masked | (a == e) | (a.isnan() & e.isnan())
        yield a[finite], e[finite], int((~finite & ~agree).sum())


def measure(
    actual: Tensor,
    expected: Tensor,
    *,
    dtype: torch.dtype | None = None,
    masks: bool = True,
    floor: float = 0.0,
    slack: float = 0.0,
) -> Measures:
    """Compare CPU tensors, of which `actual` was computed in `dtype`.

    With `masks`, all values at or below the dtype's lowest are the same. `floor` is the least that the RMS is
    taken to be, and `slack` is a difference that `error` overlooks.
    """
    dtype = dtype or actual.dtype
    if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
        return UNRELATED
    if not actual.numel() or (actual.dtype is expected.dtype and torch.equal(actual, expected)):
        return EQUAL
    lowest = 0.99 * torch.finfo(dtype).min if masks and dtype.is_floating_point else -math.inf

    count, energy = 0, 0.0
    for _, e, _ in _pieces(actual, expected, lowest):
        count, energy = count + len(e), energy + float(e @ e)
    tiny = torch.finfo(dtype).tiny if is_inexact(dtype) else 1.0
    rms = max(math.sqrt(energy / max(count, 1)), floor) or tiny

    sums, maxima, nonfinite = torch.zeros(5, dtype=torch.float64), torch.zeros(4, dtype=torch.float64), 0
    for a, e, odd in _pieces(actual, expected, lowest):
        nonfinite += odd
        if len(e):
            gap, size = (a - e).abs_(), e.abs()
            relative, scale = gap / size.clamp(min=tiny), size.clamp(min=rms)
            beyond = [(relative > limit).count_nonzero() for limit in (1e-3, 5e-3)]
            sums += torch.stack([gap @ gap, a @ a, a @ e, *beyond])
            binade = scale.clamp(min=tiny).log2_().floor_().exp2_()
            found = [((gap - slack) / scale).max(), gap.max(), relative.max(), (gap / binade).max()]
            maxima = maxima.maximum(torch.stack(found))
    squares, own_energy, product, beyond_1, beyond_5 = sums.tolist()
    error, max_abs, max_rel, places = maxima.tolist()
    total = actual.numel() * (2 if actual.is_complex() else 1)
    norms = math.sqrt(own_energy) * math.sqrt(energy)
    if not is_inexact(dtype):  # Doubles cannot tell all integers apart.
        error = max(error, float((actual != expected).any()) / total)
    cosine = min(product / norms, 1.0) if norms else float(not squares)
    return Measures(
        error=math.inf if nonfinite else error,
        l2=math.inf if nonfinite else math.sqrt(squares / max(count, 1)) / rms,
        cosine=math.nan if nonfinite else cosine,
        max_abs=max_abs,
        max_rel=max_rel,
        within_1_1000=1 - (beyond_1 + nonfinite) / total,
        within_5_1000=1 - (beyond_5 + nonfinite) / total,
        ulps=places / torch.finfo(dtype).eps if is_inexact(dtype) else max_abs,
        nonfinite=nonfinite,
    )
