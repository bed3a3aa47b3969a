"""Factories. `zeros`, `full` and their kin need nothing here: torch makes them of `empty` and `fill_`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.calls import evaluate
from npujax.dispatch.define import composite
from npujax.lowering.registry import Target
from npujax.ops.tensors import dtype_in

_MAX_LENGTH = 2**63 - 1


def _check_sizes(op: OpOverload, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < 0:
            raise RuntimeError(f"{op.name()}: {name} must be non-negative, but got {size}")


def _progression(op: OpOverload, start: float, end: float, step: float, dtype: torch.dtype) -> Any:
    if dtype is torch.bool or dtype.is_complex:
        raise NotImplementedError(f"{op.name()} is not implemented for {dtype}")
    if not (step > 0 or step < 0):
        raise RuntimeError(f"{op.name()}: step must be nonzero")
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"{op.name()}: unsupported range: {start} -> {end}")
    if end < start if step > 0 else end > start:
        raise RuntimeError(f"{op.name()}: upper bound and lower bound inconsistent with step sign")
    if (end - start) / step > _MAX_LENGTH:
        raise RuntimeError(f"{op.name()}: invalid size, possible overflow?")
    if op._opname == "range":
        length = int((end - start) / step) + 1
    elif dtype is torch.int64:
        if not int(step):
            raise ValueError(f"{op.name()}: step must be nonzero")
        length = len(range(int(start), int(end), int(step)))
    else:
        length = math.ceil((end - start) / step)
    return evaluate("npujax::arange", (start, step, length, dtype), {})


@composite("arange", target=Target.ANY_SHAPE)
def arange(op: OpOverload, *numbers: float, **options: Any) -> Any:
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    integral = all(isinstance(x, int) for x in numbers)
    return _progression(op, start, end, step, dtype_in(op, options, torch.int64 if integral else None))


@composite("range", target=Target.ANY_SHAPE)
def range_(op: OpOverload, start: float, end: float, step: float = 1, **options: Any) -> Any:
    return _progression(op, start, end, step, dtype_in(op, options))


@composite("linspace.default", "logspace.default", target=Target.ANY_SHAPE)
def spaced(
    op: OpOverload, start: complex, end: complex, steps: int, base: float = 10.0, **options: Any
) -> Any:
    _check_sizes(op, steps=steps)
    inferred = torch.get_default_dtype()
    if isinstance(start, complex) or isinstance(end, complex):
        inferred = inferred.to_complex()
    dtype = dtype_in(op, options, inferred)
    if inferred.is_complex and not dtype.is_complex:
        raise RuntimeError(
            f"{op.name()}: inferred dtype {inferred} can't be safely cast to passed dtype {dtype}"
        )
    if dtype is torch.bool and steps > 1:
        raise NotImplementedError(f"{op.name()} is not implemented for {dtype}")
    if op._opname == "linspace":
        return evaluate("npujax::linspace", (start, end, steps, dtype), {})
    return evaluate("npujax::logspace", (start, end, steps, base, dtype), {})


@composite("eye")
def eye(op: OpOverload, n: int, m: int | None = None, **options: Any) -> Any:
    m = n if m is None else m
    _check_sizes(op, n=n, m=m)
    return evaluate("npujax::eye", (n, m, dtype_in(op, options)), {})


@composite("tril_indices", "triu_indices")
def triangle_indices(op: OpOverload, row: int, col: int, offset: int = 0, **options: Any) -> Any:
    _check_sizes(op, row=row, col=col)
    upper, dtype = op._opname == "triu_indices", dtype_in(op, options, torch.int64)
    return evaluate("npujax::triangle_indices", (row, col, offset, upper, dtype), {})


@composite("_efficientzerotensor")
def zero_tensor(op: OpOverload, size: list[int], **options: Any) -> Tensor:
    """Plain zeros cost no more: XLA folds them into the ops that read them."""
    return torch.zeros(size, dtype=dtype_in(op, options), device=options["device"])


@composite("kaiser_window")
def kaiser_window(
    op: OpOverload, length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Any:
    _check_sizes(op, window_length=length)
    if not ((dtype := dtype_in(op, options)).is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{op.name()} expects a floating-point dtype, but got {dtype}")
    return evaluate("npujax::kaiser_window", (length, periodic, beta, dtype), {})
