"""Deciding whether one op did what the CPU does with the same inputs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npujax import graph as ir
from npujax.config import settings
from npujax.parity import measures
from npujax.parity.measures import FP16_MAX, Measures, Precision, is_inexact, is_narrow, measure, real
from npujax.parity.records import Status
from npujax.parity.shadowing.calls import Call
from npujax.precision.policy import HF32, Policy
from npujax.tensor.dtypes import TORCH

Reference = Callable[[Sequence[Tensor]], list[Tensor]]

_SELECTIONS = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")
"""Among equal elements, any index is right."""
_UP_TO_SIGN = ("_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_qr")
FIRST_RESULT_ONLY = ("log_sigmoid_forward", "_ctc_loss", "_embedding_bag", "_embedding_bag_forward_only")
"""Their other results are scratch space for backward."""

_MASKED = -0.99 * FP16_MAX
_JITTER = 2.0**-20
"""What summing in another order does to fp32, as a relative change of the inputs."""


@functools.lru_cache(maxsize=4096)
def _roundings(graph: ir.Graph) -> tuple[tuple[Precision, ...], tuple[Precision, ...]]:
    """What the graph's cube ops do to fp32 factors, and the precision of each of its narrow results."""
    cube, narrow = [], []
    for op, _ in ir.inline(graph).nodes:
        if not isinstance(op.policy, Policy):
            continue
        dtypes = [TORCH[type_.dtype] for type_ in op.results]
        narrow += [measures.precision_of(dtype) for dtype in dtypes if is_narrow(dtype)][:1]
        for step in (step for steps in op.policy.operands for step in steps):
            if isinstance(step, HF32):
                cube.append(measures.hf32(step.bits))
            elif isinstance(step, np.dtype) and step == np.float16 and torch.float32 in dtypes:
                cube.append(measures.FP16_CUBE)
    return tuple(cube), tuple(narrow)


def inner_precision(call: Call, graphs: Iterable[ir.Graph]) -> Precision:
    """The coarsest rounding inside the op, as opposed to that of its results. Read off what it ran."""
    found = [_roundings(graph) for graph in graphs]
    cube, narrow = ([p for pair in found for p in pair[side]] for side in (0, 1))
    in_pieces = len(narrow) > 1 or call.op.namespace != "aten"
    return measures.coarsest(*cube, *(narrow if in_pieces else ()))


def _is_mask(x: Any) -> bool:
    """Whether an operand holds what programs write for minus infinity: that, -1e9, or a dtype's lowest."""
    if isinstance(x, Tensor) and x.is_floating_point():
        x = measures.widened(x)
        return bool(((x <= -1e8) | ((x <= _MASKED) & (x >= -1.01 * FP16_MAX))).any())
    return type(x) in (int, float) and (x <= -1e8 or -1.01 * FP16_MAX <= x <= _MASKED)


def _extremes(x: Tensor) -> tuple[float, float]:
    """NaN for both if there is one."""
    low, high = real(x).aminmax() if x.numel() and is_inexact(x.dtype) else (0.0, 0.0)
    return float(low), float(high)


def is_finite(x: Tensor) -> bool:
    return all(map(math.isfinite, _extremes(x)))


def peak(x: Tensor, masks: bool = False) -> float:
    low, high = _extremes(x)
    if math.isfinite(low) and math.isfinite(high) and not masks:
        return max(-low, high)
    x = real(x).nan_to_num(0.0, 0.0, 0.0)
    return peak(x.where(x > _MASKED, 0.0) if masks else x)


class Verdict(NamedTuple):
    """On one result of an op."""

    status: Status
    own: Measures
    precision: Precision
    overflowed: int = 0
    underflowed: int = 0


class Judge:
    def __init__(self, call: Call, inputs: list[Tensor], reference: Reference, inner: Precision) -> None:
        """`inputs` are CPU copies of the call's tensors, from before it ran."""
        self.call, self._inputs, self.reference, self._inner = call, inputs, reference, inner
        self.wide = [measures.widened(x) for x in inputs]
        self.expected = reference(self.wide)

    @functools.cached_property
    def _has_mask(self) -> bool:
        numbers = [x for x in self.call.leaves if not isinstance(x, Tensor)]
        return any(map(_is_mask, (*numbers, *self.wide)))

    def is_masked(self, result: Tensor) -> bool:
        return not _extremes(result)[0] > _MASKED and self._has_mask

    @functools.cached_property
    def _native(self) -> list[Tensor]:
        """The CPU's results in the call's own dtypes, where it too rounds a scalar first."""
        if any(is_narrow(x.dtype) for x in self._inputs) and self.call.name not in ("mm", "bmm", "addmm"):
            with contextlib.suppress(Exception):
                return self.call.on_cpu(self._inputs, widen=False)
        return []

    @functools.cached_property
    def _jittered(self) -> list[Tensor]:
        """The reference's results for inputs that are off by a rounding. They show its conditioning."""
        source = torch.Generator().manual_seed(0)

        def jitter(x: Tensor) -> Tensor:
            if not is_inexact(x.dtype):
                return x
            size = max(self._inner.eps / 2, _JITTER * torch.finfo(x.dtype).eps / measures.FLOAT32.eps)
            return x * (1 + size * torch.randn(x.shape, generator=source, dtype=x.dtype, device="cpu"))

        with contextlib.suppress(Exception):
            return self.reference([jitter(x) for x in self.wide])
        return []

    def _comparable(self, i: int, actual: Tensor) -> tuple[Tensor, Tensor]:
        """With what the op is free to choose taken out."""
        call, expected = self.call, self.expected[i]
        if call.name in _UP_TO_SIGN and is_inexact(actual.dtype):
            return actual.abs(), expected.abs()
        if call.name in _SELECTIONS and i == 1 and actual.ndim and not call.given.get("stable"):
            source, dim = self.wide[0], call.given.get("dim", -1)
            indices = [x if x.ndim == source.ndim else x.unsqueeze(dim) for x in (actual, expected)]
            with contextlib.suppress(RuntimeError):
                return source.gather(dim, indices[0]), source.gather(dim, indices[1])
        return actual, expected

    def _is_excused(self, i: int, actual: Tensor, own: Measures, limit: float) -> bool:
        if self._native and measure(actual, self._native[i]).error <= limit:
            return True
        if not (is_inexact(actual.dtype) and self._jittered):
            return False
        noise = measure(self._jittered[i], self.expected[i])
        return not noise.nonfinite and own.error <= limit + 8 * noise.error and own.l2 <= limit + 8 * noise.l2

    def verdict(self, i: int, result: Tensor) -> Verdict:
        actual, expected = self._comparable(i, result)
        rounding = measures.precision_of(result.dtype)
        precision = measures.coarsest(rounding, self._inner) if rounding.eps else rounding
        if not is_inexact(result.dtype) or actual.shape != expected.shape:
            own = measure(actual, expected)
            is_wrong = own.error and not self._is_excused(i, result, own, 0)
            return Verdict("wrong" if is_wrong else "ok", own, precision)

        info, masks = torch.finfo(actual.dtype), self.is_masked(expected)
        # Half has gradual underflow. XLA flushes the denormals of wider types.
        slack = max(info.tiny * info.eps, torch.finfo(expected.dtype).tiny)
        own = measure(actual, expected, masks=masks, slack=slack)
        if own is measures.EQUAL:
            return Verdict("ok", own, precision)
        got, wanted = real(actual), real(expected)
        lost = (got == 0) & (wanted != 0)
        underflowed = int(lost.count_nonzero())
        saturates = settings.current().saturate
        overflow: Status = "saturation" if saturates else "overflow"

        if peak(wanted, masks) >= info.max * (1 + info.eps / 4):
            beyond = wanted.isfinite() & (wanted.abs() > info.max) & ~(got.abs() < info.max)
            if count := int((beyond & (wanted > 0) if masks else beyond).count_nonzero()):
                return Verdict(overflow, own, precision, count, underflowed)
        status: Status = "expected" if precision is not rounding and rounding is measures.FLOAT32 else "ok"
        if own.error > precision.op_limit:
            on_fp16_cube = self._inner is measures.FP16_CUBE
            if saturates and own.nonfinite and not is_finite(wanted):
                status = "clipped"
            elif on_fp16_cube and max(map(peak, self.wide)) > FP16_MAX:
                status = overflow
            elif on_fp16_cube and self._fits_rounded_factors(i, actual, precision.op_limit):
                status = "underflow"
            elif not self._is_excused(i, result, own, precision.op_limit):
                status = "wrong"
        if underflowed and status == "ok" and wanted[lost].double().norm() > 0.1 * wanted.double().norm():
            status = "underflow"
        return Verdict(status, own, precision, 0, underflowed)

    def _fits_rounded_factors(self, i: int, actual: Tensor, limit: float) -> bool:
        """Whether the error comes from fp32 factors that are too small for fp16."""
        if not any(0 < peak(x) < 16 * torch.finfo(torch.float16).tiny for x in self.wide):
            return False
        rounded = [x.half().float() if x.dtype is torch.float32 else x for x in self.wide]
        return measure(actual, self.reference(rounded)[i]).error <= limit
