"""A row of the table, and how it replaces a function so that torch's own tables still know it."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

Original = Callable[..., Any]
Replacement = Callable[[Any, str], Any]
"""From an attribute's owner and its name to its new value."""


class Patch(NamedTuple):
    name: str
    attributes: dict[str, str | Iterable[str]]
    """Their names, by the path of their owner."""
    replacement: Replacement
    why: str
    until: str | None = None
    """The first release of torch that does not need it. None: all from 2.11 do."""

    @property
    def needed(self) -> bool:
        return self.until is None or torch.__version__ < self.until

    def targets(self) -> list[tuple[Any, str]]:
        return [
            (pkgutil.resolve_name(owner), name)
            for owner, names in self.attributes.items()
            for name in (names.split() if isinstance(names, str) else names)
        ]

    def apply(self) -> None:
        for owner, name in self.targets() if self.needed else ():
            setattr(owner, name, self.replacement(owner, name))


def around(fn: Callable[..., Any]) -> Replacement:
    """Calls go to `fn`, which gets the original as its first argument."""

    def replacement(owner: Any, name: str) -> Any:
        original = getattr(owner, name)
        if owner is torch and isinstance(original, BuiltinFunctionType | _Builtin):
            return _Builtin(original, fn)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return fn(original, *args, **kwargs)

        if owner is torch.Tensor and original in UninitializedTensorMixin._allowed_methods:
            UninitializedTensorMixin._allowed_methods.append(patched)  # Or lazy modules could not move.
        return staticmethod(patched) if name == "__new__" else patched

    return replacement


def value(new: Any) -> Replacement:
    return lambda owner, name: new


class _Builtin:
    """Equal to the function that it replaces, which is the one that `__torch_function__` is told of."""

    __name__: str

    def __init__(self, original: Original, fn: Callable[..., Any]) -> None:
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
