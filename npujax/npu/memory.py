"""`torch.npu.memory`: the figures that torch_npu's caching allocator would give."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from npujax.backend import timelines
from npujax.checks.order import capture, waits
from npujax.npu import devices, mem_pools, streams
from npujax.npu.host_memory import (  # noqa: F401
    FIELDS,
    host_empty_cache,
    host_memory_stats_as_nested_dict,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)
from npujax.npu.mem_pools import MemPool, use_mem_pool  # noqa: F401
from npujax.npu.refusals import NPUPluggableAllocator, change_current_allocator  # noqa: F401
from npujax.npu.tuning import empty_virt_addr_cache  # noqa: F401
from npujax.tensor import allocator_options, snapshots
from npujax.tensor.allocator import POOLS, Allocator, Stat
from npujax.tensor.memory import Memory, memory_of, readable

_SUMMARY = {
    "Allocated memory": "allocated_bytes",
    "Requested memory": "requested_bytes",
    "Reserved memory": "reserved_bytes",
    "Non-releasable memory": "inactive_split_bytes",
    "Allocations": "allocation",
    "Segments": "segment",
    "Non-releasable blocks": "inactive_split",
}


def _of(device: Any) -> contextlib.AbstractContextManager[Allocator]:
    return memory_of(devices.index_of(device)).allocator()


def _all() -> Iterator[Memory]:
    return map(memory_of, range(devices.device_count()))


def _stats(allocator: Allocator) -> list[Stat]:
    return [stat for group in (*allocator.stats.values(), allocator.oversize) for stat in group.values()]


def memory_allocated(device: Any = None) -> int:
    with _of(device) as allocator:
        return allocator.allocated.current


def max_memory_allocated(device: Any = None) -> int:
    with _of(device) as allocator:
        return allocator.allocated.peak


def memory_reserved(device: Any = None) -> int:
    with _of(device) as allocator:
        return allocator.reserved.current


def max_memory_reserved(device: Any = None) -> int:
    with _of(device) as allocator:
        return allocator.reserved.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    with _of(device) as allocator:
        for stat in _stats(allocator):
            stat.peak = stat.current


def reset_accumulated_memory_stats(device: Any = None) -> None:
    with _of(device) as allocator:
        allocator.counters = dict.fromkeys(allocator.counters, 0)
        for stat in _stats(allocator):
            stat.allocated = stat.freed = 0


memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The chip's free and total bytes. What the allocator has cached is not free."""
    with _of(device) as allocator:
        return max(allocator.chip.memory - allocator.reserved.current, 0), allocator.chip.memory


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"the memory fraction must be a float, but got {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the memory fraction must be from 0 to 1, but got {fraction}")
    with _of(device) as allocator:
        allocator.fraction = fraction


def get_per_process_memory_fraction(device: Any = None) -> float:
    with _of(device) as allocator:
        return allocator.fraction


def empty_cache() -> None:
    """Release the segments that hold no tensor, on every device. As on a card, the host waits for each."""
    for memory in _all():
        if capture.active is None:
            waits.learn(timelines.mark_device(memory.device.index))
        with memory.allocator() as allocator:
            allocator.empty_cache()


_raw_blocks: dict[int, torch.Tensor] = {}


def caching_allocator_alloc(size: int, device: Any = None, stream: Any = None) -> int:
    """The block counts in the statistics. Its address is made up, like any other, so nothing may read it."""
    with streams.stream(streams.ExternalStream(stream, device) if isinstance(stream, int) else stream):
        block = torch.empty(size, dtype=torch.uint8, device=f"npu:{devices.index_of(device)}")
    if size:
        _raw_blocks[block.data_ptr()] = block
    return block.data_ptr() if size else 0


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr and _raw_blocks.pop(mem_ptr, None) is None:
        raise RuntimeError(f"{mem_ptr!r} is not the address of a live block from caching_allocator_alloc")


def get_allocator_backend() -> str:
    return "native"


def _set_allocator_settings(settings: str) -> None:
    for memory in _all():
        with memory.allocator() as allocator:
            options = allocator_options.parse(
                settings, "_set_allocator_settings", allocator.options, allocator_options.AT_RUN_TIME
            )
            allocator.configure(allocator.chip, options)


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    def figures(stat: Stat) -> dict[str, int]:
        return {field: getattr(stat, field) for field in FIELDS}

    with _of(device) as allocator:
        stats = allocator.stats
        names = {name: name for name in stats["all"]} | {
            "active": "allocation",
            "active_bytes": "allocated_bytes",
        }
        is_limited = allocator.options.max_split_size_mb != allocator_options.DEFAULTS.max_split_size_mb
        return {
            **{key: {pool: figures(stats[pool][name]) for pool in POOLS} for key, name in names.items()},
            **{name: figures(stat) for name, stat in allocator.oversize.items()},
            **allocator.counters,
            "max_split_size": allocator.max_split if is_limited else -1,
        }


def _flattened(tree: dict[str, Any], prefix: str = "") -> list[tuple[str, int]]:
    return [
        entry
        for key, x in tree.items()
        for entry in (_flattened(x, f"{prefix}{key}.") if isinstance(x, dict) else [(prefix + key, x)])
    ]


def memory_stats(device: Any = None) -> OrderedDict[str, int]:
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def host_memory_stats() -> OrderedDict[str, int]:
    return OrderedDict(sorted(_flattened(host_memory_stats_as_nested_dict())))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    stats = memory_stats_as_nested_dict(device)
    rows = [(f"Memory of npu:{devices.index_of(device)}", "Now", "Peak", "Total added", "Total freed")]
    for title, key in _SUMMARY.items():
        spell: Any = readable if key.endswith("bytes") else str
        for pool in POOLS[:1] if abbreviated else POOLS:
            name = title if pool == "all" else f"  in the {pool.replace('_', ' ')}"
            rows.append((name, *(spell(stats[key][pool][field]) for field in FIELDS)))  # type: ignore[arg-type]
    lines = [f"{name:<22}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows]
    events = f"Out of memory: {stats['num_ooms']} times. Retries with an emptied cache: {stats['num_alloc_retries']}."
    return "\n".join([*lines, events, "The workspaces of operators are not known, and not counted."])


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """The segments of every device, or only those of one pool."""
    segments = _snapshot()["segments"]
    return [x for x in segments if mempool_id is None or x["segment_pool_id"] == tuple(mempool_id)]


def _record_memory_history(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
) -> None:
    """As upstream, it applies to every device. There are only Python stacks."""
    for name, given, choices in (
        ("enabled", enabled, (None, "state", "all")),
        ("context", context, (None, *snapshots.LEVELS)),
        ("stacks", stacks, ("python", "all")),
    ):
        if given not in choices:
            raise ValueError(f"_record_memory_history: {name} must be one of {choices}, but got {given!r}")
    if not isinstance(max_entries, int) or max_entries < 0:
        raise ValueError(f"_record_memory_history: max_entries must be a count, but got {max_entries!r}")
    for memory in _all():
        with memory.allocator() as allocator:
            earlier, memory.history = memory.history, None
            if earlier is not None:
                allocator.listeners.remove(earlier)
            if enabled is not None:
                memory.history = snapshots.History(
                    allocator, context, max_entries * (enabled == "all"), earlier
                )
                allocator.listeners.append(memory.history)


def _snapshot(device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """As upstream, it has every device."""
    if augment_with_fx_traces:
        raise NotImplementedError("_snapshot: npujax keeps no FX traces to augment a snapshot with")
    segments, traces = [], []
    for memory in _all():
        with memory.allocator() as allocator:
            segments += snapshots.segments(memory.index, allocator, memory.history)
            segments += mem_pools.segments(memory, allocator)
            traces.append([dict(entry) for entry in memory.history.entries] if memory.history else [])
    return {"segments": segments, "device_traces": traces}


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    """Write a file for https://pytorch.org/memory_viz."""
    snapshot = _snapshot(augment_with_fx_traces=augment_with_fx_traces)
    with open(filename, "wb") as file:
        pickle.dump(snapshot, file, protocol=4)  # The viewer reads no other.
