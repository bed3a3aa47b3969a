"""The dtypes that an op is defined for. torch checks them in its kernels, so its meta functions do not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jax import Array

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
