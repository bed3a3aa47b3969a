"""Counting each trip to the CPU, and saying what `NPUJAX_FALLBACK` asks for."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from npujax.config import settings
from npujax.runtime.metrics import counters

_warned: set[str] = set()


def announce(name: str, operands: Iterable[Any], reason: str = "has no XLA lowering") -> None:
    mode = settings.current().fallback
    got = ", ".join(f"{x.dtype}{list(x.shape)}" for x in operands)
    problem = f"{name}({got}) {reason}"
    if mode == "error":
        raise NotImplementedError(f"{problem}, and NPUJAX_FALLBACK=error forbids running it on the CPU")
    if mode == "warn" and name not in _warned:
        _warned.add(name)
        warnings.warn(f"{problem}, so it runs on the CPU. NPUJAX_FALLBACK=allow hides this", stacklevel=1)
    counters.fallbacks[name] += 1
