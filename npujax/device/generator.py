"""The device's random state: a seed, and a count of the random ops called since it was set."""

from __future__ import annotations

import functools

import torch


class Generator:
    def __init__(self, seed: int) -> None:
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> None:
        self.seed = int(seed) % (1 << 64)
        self.offset = 0

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self.seed, self.offset], dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8 or state.shape != (16,):
            raise RuntimeError("an npu RNG state is the 16-byte uint8 tensor that get_rng_state() returns")
        self.seed, self.offset = state.cpu().clone().view(torch.uint64).tolist()


_START = torch.initial_seed()


@functools.cache
def default_of(index: int) -> Generator:
    return Generator(_START)


def draw(generator: torch.Generator | None, index: int) -> tuple[int, int]:
    """The seed, as a signed word, and the offset for one random op."""
    if generator is not None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), 0
    default = default_of(index)
    default.offset += 1
    return (default.seed ^ (1 << 63)) - (1 << 63), default.offset - 1
