"""Taking an op whole that torch would split above autograd.

The replacement runs above autograd too. It has to be made of ops with a derivative and a shape function,
such as those defined in `library`, and then it can be traced like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npujax.backend import bootstrap, private, schema
from npujax.dispatch.routes import F

library = bootstrap.library("npujax", "FRAGMENT")
_aten = bootstrap.library("aten")


def _needs_pieces(args: tuple[Any, ...]) -> bool:
    """torch.func, forward-mode AD and subclasses such as DTensor have rules only for torch's own ops."""
    transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return transformed or any(map(is_traceable_wrapper_subclass, args))


def _kernel(op: OpOverload, fn: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if _needs_pieces(args) else fn(op, *args, **kwargs)
        if result is NotImplemented:
            return private.call_kernel(op, private.Key.CompositeImplicitAutograd, *args, **kwargs)
        return result

    return kernel


def whole(*names: str) -> Callable[[F], F]:
    """Called as a handler is. NotImplemented leaves the call to torch's pieces, and their errors."""

    def decorate(fn: F) -> F:
        for op in (op for name in names for op in schema.overloads(f"aten::{name}")):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):  # Inference mode skips the first.
                _aten.impl(op, _kernel(op, fn), key)
        return fn

    return decorate
