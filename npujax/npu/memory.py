"""`torch.npu.memory`: the bytes of the live storages. With no cache, reserved equals allocated."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from npujax.config import settings
from npujax.npu import devices
from npujax.tensor.memory import Memory, memory_of, readable


def _of(device: Any) -> Memory:
    return memory_of(devices.index_of(device))


def memory_allocated(device: Any = None) -> int:
    return _of(device).allocated


def max_memory_allocated(device: Any = None) -> int:
    return _of(device).peak


def reset_peak_memory_stats(device: Any = None) -> None:
    memory = _of(device)
    memory.peak = memory.allocated


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _of(device).reset_totals()


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The chip's free and total bytes."""
    total = settings.current().chip.memory
    return max(total - memory_allocated(device), 0), total


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"the memory fraction must be a float, but got {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the memory fraction must be from 0 to 1, but got {fraction}")
    _of(device).fraction = fraction


def get_per_process_memory_fraction(device: Any = None) -> float:
    return _of(device).fraction


def empty_cache() -> None:
    """A storage's memory is given back as soon as it dies."""


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    memory = _of(device)
    used = {
        "current": memory.allocated,
        "peak": memory.peak,
        "allocated": memory.claimed,
        "freed": memory.freed,
    }
    return {
        **{f"{kind}_bytes": {"all": dict(used)} for kind in ("allocated", "active", "requested", "reserved")},
        "inactive_split_bytes": {"all": dict.fromkeys(used, 0)},
        "num_alloc_retries": 0,
        "num_ooms": memory.refusals,
    }


def _flattened(tree: dict[str, Any], prefix: str = "") -> list[tuple[str, int]]:
    return [
        entry
        for key, x in tree.items()
        for entry in (_flattened(x, f"{prefix}{key}.") if isinstance(x, dict) else [(prefix + key, x)])
    ]


def memory_stats(device: Any = None) -> OrderedDict[str, int]:
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    memory = _of(device)
    rows = {
        "Allocated now": readable(memory.allocated),
        "Peak": readable(memory.peak),
        "Allocated in all": readable(memory.claimed),
        "Freed in all": readable(memory.freed),
        "Limit": readable(memory.limit()),
        "Out of memory": f"{memory.refusals} times",
    }
    return "\n".join([f"Memory of {memory.device}", *(f"  {name:<18}{x:>12}" for name, x in rows.items())])
