"""Each device's memory: what its live storages take, and made-up addresses for them."""

from __future__ import annotations

import functools

import torch

from npujax import settings

_ALIGNMENT = 512


class Memory:
    def __init__(self, index: int) -> None:
        self.device = torch.device("npu", index)
        self.allocated = 0
        # No process can map these addresses, so a stray read cannot go unnoticed.
        self._next = (1 << 62) + (index << 56)

    def claim(self, nbytes: int) -> None:
        """A negative number gives memory back."""
        if nbytes > 0 and self.allocated + nbytes > (chip := settings.current().chip).memory:
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {nbytes / 2**30:.2f} GiB ({chip.name} has "
                f"{chip.memory / 2**30:.2f} GiB, of which {self.allocated / 2**30:.2f} GiB is allocated)"
            )
        self.allocated += nbytes

    def address(self, nbytes: int) -> int:
        address = self._next
        self._next += (nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        return address if nbytes else 0


memory_of = functools.cache(Memory)
