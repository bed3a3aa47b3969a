"""The dtypes and axes that an op is defined for. torch checks them in its kernels, so its meta functions do not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jax import Array

from npujax.graph import Type
from npujax.precision import is_float

F = TypeVar("F", bound=Callable[..., Any])


def _only(kinds: str, description: str) -> Callable[[F], F]:
    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def checked(x: Array, *args: Any, **kwargs: Any) -> Any:
            if ("f" if is_float(x.dtype) else x.dtype.kind) not in kinds:
                raise TypeError(f"it takes {description}")
            return fn(x, *args, **kwargs)

        return cast(F, checked)

    return decorate


on_floats = _only("f", "real floating-point numbers")
on_inexact = _only("fc", "floating-point or complex numbers")
on_integers = _only("iu", "integers")
on_reals = _only("iuf", "integers or real floating-point numbers")
on_ordered = _only("biuf", "no complex numbers")


def expect_float(op: str, x: Array | Type) -> None:
    if not is_float(x.dtype):
        raise NotImplementedError(f"{op} is not implemented for {x.dtype}: it needs a floating-point dtype")


def axis_of(x: Array, dim: int) -> int:
    """A checked `dim`, as an axis of `jnp.atleast_1d(x)`."""
    rank = max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank
