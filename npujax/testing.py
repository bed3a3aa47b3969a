"""Assertions for parity test suites."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

import npujax
from npujax.formats.ids import parse

__all__ = ["assert_parity"]


def assert_parity(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    grad: bool = False,
    chips: str | Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    formats: Iterable[int] | None = None,
) -> None:
    """Raise an AssertionError with the verdict unless `npujax.compare` passes.

    It does so for each pair of `dtypes`, which all floating-point inputs and parameters are cast to, and
    `formats`, which the inputs of a fitting rank are stored in.
    """
    __tracebackhide__ = True
    npujax.compare  # noqa: B018  (loads the device, or says why it cannot)
    from npujax.parity.compare import examine, program_of

    program = program_of(fn, args, kwargs, grad)
    chips = chips if isinstance(chips, str | None) else list(chips)
    swept_dtypes: list[Any] = [None] if dtypes is None else list(dtypes)
    swept_formats: list[Any] = [None] if formats is None else [parse("assert_parity", f) for f in formats]
    if not swept_dtypes or not swept_formats:
        raise ValueError("assert_parity: an empty sweep would check nothing")
    if dtypes is not None and not all(
        isinstance(d, torch.dtype) and d.is_floating_point for d in swept_dtypes
    ):
        raise TypeError(f"assert_parity: dtypes must be floating-point torch dtypes, but got {swept_dtypes}")

    failures = []
    for dtype, format_ in itertools.product(swept_dtypes, swept_formats):
        report = examine(replace(program, dtype=dtype, format=format_), chips)
        if not report.passed:
            case = ", ".join(str(x) for x in (dtype, format_) if x is not None)
            failures.append(f"With {case}: {report.verdict}" if case else report.verdict)
    if failures:
        raise AssertionError("\n\n".join(failures))
