"""The device's random state: a seed, and a count of the random ops called since it was set."""

from __future__ import annotations

import functools
import secrets
import weakref
from typing import Any

import torch

from npujax.backend import private

_by_handle: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
"""Kernels may be handed a new Python object of the base class, for the same C++ generator."""


class Generator(private.Generator):
    """What `torch.Generator("npu")` gives. To torch's C++ it is a CPU generator."""

    __module__ = "npujax.device.generator"  # What checkpoints name, and what `safe_globals` has to match.

    def __new__(cls, index: int) -> Generator:
        return super().__new__(cls)

    def __init__(self, index: int) -> None:
        self._index = index
        self.manual_seed(super().initial_seed())
        _by_handle[self._cdata] = self  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu", self._index)

    def manual_seed(self, seed: int) -> Generator:
        super().manual_seed(seed)
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        if not isinstance(offset, int) or not 0 <= offset < 1 << 63:
            raise RuntimeError(f"a generator's offset is an int from 0 to 2**63 - 1, but got {offset!r}")
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self._seed, self._offset], dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> Generator:
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8 or state.shape != (16,):
            raise RuntimeError("an npu RNG state is the 16-byte uint8 tensor that get_rng_state() returns")
        raw = bytes(state.tolist())
        seed, offset = (int.from_bytes(half, "little") for half in (raw[:8], raw[8:]))
        return self.set_offset(offset).manual_seed(seed).set_offset(offset)

    def clone_state(self) -> Generator:
        return Generator(self._index).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._index,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:  # type: ignore[override]
        self.set_state(state)


_START = torch.initial_seed()


@functools.cache
def default_of(index: int) -> Generator:
    return Generator(index).manual_seed(_START)


def draw(generator: torch.Generator | None, index: int) -> tuple[int, int]:
    """The seed, as a signed integer, and the offset for one random op. A CPU generator gives a new seed."""
    source = default_of(index) if generator is None else _by_handle.get(generator._cdata)  # type: ignore[attr-defined]
    if source is None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), 0
    source._offset += 1
    return (source._seed ^ (1 << 63)) - (1 << 63), source._offset - 1
