"""Replacing a function of torch's, so that torch's own tables still know it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

Patch = Callable[..., Any]


class PatchSet:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, str, Patch]] = []

    def __call__(self, name: str, *owners: Any) -> Callable[[Patch], Patch]:
        """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

        def decorate(fn: Patch) -> Patch:
            self._entries += [(owner, name, fn) for owner in owners]
            return fn

        return decorate

    def apply(self) -> None:
        """Does nothing the second time."""
        entries, self._entries = self._entries, []
        for owner, name, fn in entries:
            original = getattr(owner, name)
            is_op = owner is torch and isinstance(original, BuiltinFunctionType | _Builtin)
            patched = _Builtin(original, fn) if is_op else _wrap(original, fn)
            setattr(owner, name, staticmethod(patched) if name == "__new__" else patched)
            if owner is torch.Tensor and original in UninitializedTensorMixin._allowed_methods:
                UninitializedTensorMixin._allowed_methods.append(patched)  # Or lazy modules could not move.


def _wrap(original: Patch, fn: Patch) -> Patch:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return fn(original, *args, **kwargs)

    return patched


class _Builtin:
    """Equal to the function that it replaces, which is the one that `__torch_function__` is told of."""

    __name__: str

    def __init__(self, original: Patch, fn: Patch) -> None:
        functools.update_wrapper(self, original)
        self._original, self._fn = original, fn
        if (op := torch.jit._builtins._find_builtin(original)) is not None:
            torch.jit._builtins._register_builtin(self, op)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fn(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch._C._VariableFunctionsClass, self.__name__)  # type: ignore[attr-defined]
