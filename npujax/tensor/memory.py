"""Each device's memory: what its live storages take, and made-up addresses for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ClassVar

import torch

from npujax.config import settings

_ALIGNMENT = 512


class Memory:
    provisional: ClassVar[Callable[[], bool]] = bool
    """Whether the storages now being made only serve to work out a plan. They break no limit or record."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("npu", index)
        self.fraction = 1.0  # Of the chip's memory, that this process may use.
        self.allocated = 0
        self.peak = 0
        self.reset_totals()
        # No process can map these addresses, so a stray read cannot go unnoticed.
        self._next = (1 << 62) + (index << 56)

    def reset_totals(self) -> None:
        self.claimed = self.freed = self.refusals = 0

    def claim(self, nbytes: int) -> None:
        """A negative number gives memory back."""
        if nbytes <= 0:
            self.freed -= nbytes
        elif self.allocated + nbytes > self.limit() and not Memory.provisional():
            raise self._refuse(nbytes)
        else:
            self.claimed += nbytes
        self.allocated += nbytes
        if self.allocated > self.peak and not Memory.provisional():
            self.peak = self.allocated

    def limit(self) -> float:
        return settings.current().chip.memory * self.fraction

    def _refuse(self, nbytes: int) -> torch.OutOfMemoryError:
        self.refusals += 1
        chip = settings.current().chip
        share = f", this process may use {readable(self.limit())}" if self.fraction < 1 else ""
        return torch.OutOfMemoryError(
            f"NPU out of memory. Tried to allocate {readable(nbytes)} ({self.device}, an {chip.name}, has "
            f"{readable(chip.memory)}{share}, and {readable(self.allocated)} is allocated)"
        )

    def address(self, nbytes: int) -> int:
        address = self._next
        self._next += (nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        return address if nbytes else 0


def readable(nbytes: float) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes:.0f} B"


memory_of = functools.cache(Memory)
