"""The table of lowerings.

A lowering takes the op's positional arguments in schema order, with the schema's defaults filled in:

- a tensor is a `jax.Array`, already promoted and widened as the op's `Precision` says;
- a `Scalar` is a 0-d array in the compute dtype, so that a new value compiles nothing;
- a list is a tuple, a dtype is numpy's, and all else is a plain Python value.

It gets the keyword-only arguments that it names, and two more on request: `out`, the `Type` of the result (a
tuple if there are several), and `key`, a fresh random key. What it returns is cast and reshaped to `out`, so
`keepdim` needs no code, and None stands for zeros. It is not called if every result is empty.

It runs once per signature, at the call: what it raises there reaches the user as torch's own errors do.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from npujax.precision import Precision

F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a lowering for arguments that it does not cover. The call becomes a counted CPU fallback."""


@dataclass(frozen=True)
class Lowering:
    """The options name parameters as the op's schema does."""

    fn: Callable[..., Any]
    precision: Precision = Precision.WIDEN
    pointwise: bool = False
    """Each output element depends on the same element of the operands alone, so it can run on packed data."""
    keep: tuple[str, ...] = ()
    """Operands that the precision policy leaves alone, such as the condition of `where`."""
    static: tuple[str, ...] = ()
    """Scalars that decide a shape or an algorithm, and so arrive as Python numbers."""
    runtime: tuple[str, ...] = ()
    """`int` and `float` parameters that should arrive as 0-d arrays, as Scalars do."""
    shape_only: tuple[str, ...] = ()
    """Tensors whose values are not read. They arrive as `Type`s."""
    mutates: tuple[str, ...] = ()
    """Tensors that the op updates. The lowering returns their new values behind its results."""
    meta: bool = True
    """Take the result types from torch. If False they are the lowering's, and it cannot ask for `out`."""
    wide: tuple[int, ...] = ()
    """With `meta=False`: the results that stay in fp32 when the operands are half."""

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.fn).parameters)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(name for name, p in self.parameters.items() if p.kind is p.KEYWORD_ONLY)


LOWERINGS: dict[str, Lowering] = {}
"""By name: `aten::add.Tensor` is one overload, `aten::add` all the functional ones."""


def _register(names: list[str], entry: Lowering) -> None:
    for name in names:
        if name in LOWERINGS:
            raise ValueError(f"{name} already has a lowering, in {LOWERINGS[name].fn.__module__}")
        LOWERINGS[name] = entry


def qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def lowering(*names: str, **options: Any) -> Callable[[F], F]:
    """Register a function for these ops. Their in-place and `out=` forms follow."""
    if "schema" in options:
        from npujax.lowering.ascend.define import fused

        return fused(**options)

    def decorate(fn: F) -> F:
        _register([qualified(name) for name in names], Lowering(fn, **options))
        return fn

    return decorate


def pointwise(*names: str, precision: Precision = Precision.PROMOTE, **options: Any) -> Callable[[F], F]:
    return lowering(*names, precision=precision, pointwise=True, **options)


def primitive(fn: F) -> F:
    """Register one of the IR's own ops, under the function's name."""
    _register([fn.__name__], Lowering(fn, Precision.EXACT))
    return fn


def find(name: str) -> Lowering | None:
    return LOWERINGS.get(name) or LOWERINGS.get(name.partition(".")[0])
