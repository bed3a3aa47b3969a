"""Ascend's extra layers and functions, and `transfer_to_npu`. Each loads when it is first named."""

import importlib
from typing import Any

_PARTS = ("function", "module")


def __getattr__(name: str) -> Any:
    if name in _PARTS:
        return importlib.import_module(f"{__name__}.{name}")
    if not name.startswith("_") and name != "transfer_to_npu":  # That one acts only on an explicit import.
        for part in map(__getattr__, _PARTS):
            if hasattr(part, name):
                return getattr(part, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
