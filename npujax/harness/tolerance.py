"""The two comparisons of Ascend's `TestCase`, quirks included, since suites are calibrated against them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WIDE = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16")


def _array_gap(x: Any, y: Any, prec: float, prec16: float) -> str | None:
    if x.dtype == bool:
        return f"{np.count_nonzero(x != y)} of {x.size} elements differ" if (x != y).any() else None
    if x.dtype != np.float16 and x.dtype.name not in _WIDE:
        return f"{x.dtype} cannot be compared"
    p, floor = (prec16, 6e-8) if x.dtype == np.float16 else (prec, 1e-9)
    nan = np.isnan(x)
    if (nan != np.isnan(y)).any():
        return "NaNs are in different places"
    with np.errstate(all="ignore"):
        distance = np.abs(y - x)
        absolute = np.count_nonzero(~((distance <= p) | nan))
        if absolute <= x.size * p:
            return None
        relative = np.count_nonzero(~((distance / (np.maximum(np.abs(x), np.abs(y)) + floor) <= p) | nan))
    if relative <= x.size * p:
        return None
    return (
        f"of {x.size} elements, {absolute} differ by more than {p} and {relative} by more than {p} relatively"
    )


def relative_gap(x: Any, y: Any, prec: float, prec16: float, auto_trans_dtype: bool) -> str | None:
    """Why `assertRtolEqual` fails, or None. A share of outliers equal to the tolerance itself is allowed."""
    if isinstance(x, str) or isinstance(y, str):
        raise TypeError("assertRtolEqual cannot compare strings")
    if isinstance(x, Sequence) and isinstance(y, Sequence):
        gaps = (relative_gap(a, b, prec, prec16, auto_trans_dtype) for a, b in zip(x, y))
        return next(filter(None, gaps), None)
    if isinstance(x, Tensor) and isinstance(y, Sequence):
        y = torch.tensor(y, dtype=x.dtype)
    elif isinstance(x, Sequence) and isinstance(y, Tensor):
        x = torch.tensor(x, dtype=y.dtype)
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        x, y = x.detach().cpu(), y.detach().cpu()
        x = x.to(y.dtype) if auto_trans_dtype else x
        if not x.dtype == y.dtype == torch.bfloat16:
            x, y = x.numpy(), y.numpy()
    elif isinstance(x, Number) and isinstance(y, Number):
        x, y = np.array(x), np.array(y)
    if x.shape != y.shape:
        return f"shapes differ: {tuple(x.shape)} and {tuple(y.shape)}"
    if x.dtype != y.dtype:
        return f"dtypes differ: {x.dtype} and {y.dtype}"
    if isinstance(x, Tensor):
        return None if torch.allclose(x, y, prec16, prec16) else f"some elements differ by more than {prec16}"
    return _array_gap(x, y, prec, prec16) if x.size else None


def _tensor_gap(x: Tensor, y: Tensor, prec: float, allow_inf: bool, exact_dtype: bool) -> str | None:
    if (x.shape, x.is_sparse, x.is_quantized) != (y.shape, y.is_sparse, y.is_quantized):
        return f"sizes or kinds differ: {tuple(x.shape)} and {tuple(y.shape)}"
    if exact_dtype and x.dtype != y.dtype:
        return f"dtypes differ: {x.dtype} and {y.dtype}"
    if not x.numel():
        return None
    x, y = (t.detach().dequantize() if t.is_quantized else t.detach().to_dense() for t in (x, y))
    dtype = torch.float32 if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) else x.dtype
    x, y = x.cpu().to(dtype), y.cpu().to(dtype)
    if dtype is torch.bool:
        x, y = x.int(), y.int()
    if (x.isnan() != y.isnan()).any():
        return "NaNs are in different places"
    distance = torch.where(x.isnan() | (x.isinf() & (x == y) & allow_inf), 0, x - y)
    worst = (distance if dtype is torch.int8 else distance.abs()).max().item()
    return None if worst <= prec else f"the largest difference is {worst}, and {prec} is allowed"


def absolute_gap(
    x: Any, y: Any, prec: float, allow_inf: bool = False, exact_dtype: bool = False
) -> str | None:
    """Why `assertEqual` fails, or None."""

    def first_gap(pairs: Iterable[tuple[Any, Any]]) -> str | None:
        return next(filter(None, (absolute_gap(a, b, prec, allow_inf, exact_dtype) for a, b in pairs)), None)

    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return _tensor_gap(x, y, prec, allow_inf, exact_dtype)
    if isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
        x, y = (v.item() if isinstance(v, Tensor) else v for v in (x, y))
    if isinstance(x, Number) and isinstance(y, Number):
        a: Any = x
        if np.inf in (abs(a), abs(y)):  # type: ignore[arg-type]
            return None if allow_inf and x == y else f"{x} and {y} are not both finite"
        return None if abs(a - y) <= prec else f"{x} and {y} differ by more than {prec}"
    if isinstance(x, dict) and isinstance(y, dict):
        ordered = isinstance(x, OrderedDict) and isinstance(y, OrderedDict)
        if (list(x) != list(y)) if ordered else (set(x) != set(y)):
            return f"keys differ: {list(x)} and {list(y)}"
        return first_gap((x[key], y[key]) for key in x)
    if all(np.iterable(v) and not isinstance(v, str | bytes | set) for v in (x, y)):
        return first_gap(zip(x, y)) if len(x) == len(y) else f"lengths differ: {len(x)} and {len(y)}"
    return None if x == y else f"{x!r} != {y!r}"
