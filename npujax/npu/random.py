"""`torch.npu.random`: seeding the device's generator, and saving and restoring its state."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from npujax.backend import generator
from npujax.npu import devices


def manual_seed(seed: int) -> None:
    generator.default_of(devices.current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(devices.device_count()):
        generator.default_of(index).manual_seed(seed)


def seed() -> None:
    manual_seed(secrets.randbits(64))


def seed_all() -> None:
    manual_seed_all(secrets.randbits(64))


def initial_seed() -> int:
    return generator.default_of(devices.current_device()).initial_seed()


def get_rng_state(device: Any = "npu") -> Tensor:
    return generator.default_of(devices.index_of(device)).get_state()


def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
    generator.default_of(devices.index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(devices.device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
