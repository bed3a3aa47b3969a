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
    kwargs = {name: value for name in names for axis, value in choice.items() if axis in name}
    if "device" in names:
        kwargs["device"] = "npu"
    return lambda self: method(self, **kwargs)


def instantiate_tests(cls: type) -> type:
    for name, method in list(vars(cls).items()):
        marked = [axis for axis in ("dtype", "format") if hasattr(method, f"{axis}s")]
        if marked:
            delattr(cls, name)
            for values in itertools.product(*(getattr(method, f"{axis}s") for axis in marked)):
                suffix = "_".join(str(value).removeprefix("torch.") for value in values)
                setattr(cls, f"{name}_{suffix}", _bound(method, dict(zip(marked, values))))
    return cls
