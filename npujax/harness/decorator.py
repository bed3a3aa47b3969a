"""`torch_npu.testing.decorator`: one test method for each dtype and format."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from npujax.harness.common_utils import Decorator


def _mark(attribute: str, values: tuple[Any, ...]) -> Decorator:
    if not values:
        raise RuntimeError(f"no {attribute} were given")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        setattr(fn, attribute, values)
        return fn

    return decorate


def Dtypes(*dtypes: torch.dtype) -> Decorator:
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise RuntimeError(f"Dtypes takes torch dtypes, but got {dtypes}")
    return _mark("dtypes", dtypes)


def Formats(*formats: int) -> Decorator:
    return _mark("formats", formats)


def _bound(method: Callable[..., Any], choice: dict[str, Any]) -> Callable[[Any], Any]:
    names = inspect.signature(method).parameters
    kwargs = {name: value for name in names for word, value in choice.items() if word in name}
    if "device" in names:
        kwargs["device"] = "npu"
    return lambda self: method(self, **kwargs)


def instantiate_tests(cls: type) -> type:
    for name, method in list(vars(cls).items()):
        axes = {
            word: getattr(method, f"{word}s") for word in ("dtype", "format") if hasattr(method, f"{word}s")
        }
        if axes:
            delattr(cls, name)
            for values in itertools.product(*axes.values()):
                suffix = "_".join(str(value).removeprefix("torch.") for value in values)
                setattr(cls, f"{name}_{suffix}", _bound(method, dict(zip(axes, values))))
    return cls
