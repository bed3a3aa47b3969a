"""The process-wide settings. An op keeps those under which it was called, whenever it comes to run."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from npujax import chips

_CHOICES = {"mode": ("graph", "eager"), "fallback": ("warn", "allow", "error")}


@dataclass(frozen=True, eq=False)
class Settings:
    """Interned, so that a cache key can hold it by identity."""

    mode: str = "graph"
    chip: chips.Chip = chips.DEFAULT
    fallback: str = "warn"
    allow_internal_format: bool = False
    jit_compile: bool = False
    conv_hf32: bool = True
    matmul_hf32: bool = False


_interned = functools.cache(Settings)
_chosen: dict[str, Any] = {}
"""What the program has set. The environment, then the defaults, decide the rest."""


def _parse(name: str, text: str, source: str) -> Any:
    choices = tuple(chips.CHIPS) if name == "chip" else _CHOICES[name]
    if text not in choices:
        raise ValueError(f"{source} must be one of {', '.join(choices)}, but got {text!r}")
    return chips.CHIPS[text] if name == "chip" else text


@functools.cache
def current() -> Settings:
    values = dict(_chosen)
    for name in ("mode", "chip", "fallback"):
        variable = f"NPUJAX_{name.upper()}"
        if name not in values and (text := os.environ.get(variable)):
            values[name] = _parse(name, text, variable)
    return _interned(**dict(sorted(values.items())))


class Change:
    """Takes effect at once. Used in a `with` statement, it is undone at the end of the block."""

    def __init__(self, **values: Any) -> None:
        self._names = tuple(values)
        self._before = {name: _chosen[name] for name in values if name in _chosen}
        _chosen.update(values)
        current.cache_clear()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for name in self._names:
            _chosen.pop(name, None)
        _chosen.update(self._before)
        current.cache_clear()


def configure(*, mode: str | None = None, chip: str | None = None, fallback: str | None = None) -> Change:
    """Override `NPUJAX_MODE`, `NPUJAX_CHIP` or `NPUJAX_FALLBACK`, for the process or for a `with` block."""
    given = {"mode": mode, "chip": chip, "fallback": fallback}
    return Change(**{name: _parse(name, text, name) for name, text in given.items() if text is not None})
