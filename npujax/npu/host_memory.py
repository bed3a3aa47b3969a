"""The figures that the cache of pinned memory would give, by the rules of torch's `CachingHostAllocator.h`."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import UntypedStorage

from npujax.backend import pinned
from npujax.tensor.allocator import Stat

FIELDS = ("current", "peak", "allocated", "freed")


class _Blocks:
    def __init__(self) -> None:
        self.count, self.bytes = Stat(), Stat()

    def add(self, size: int, count: int) -> None:
        self.count.add(count)
        self.bytes.add(count * size)


class _Cache:
    def __init__(self) -> None:
        self.owned = _Blocks()
        self.active: dict[int, _Blocks] = collections.defaultdict(_Blocks)
        self.idle: collections.Counter[int] = collections.Counter()
        self.returned: collections.deque[int] = collections.deque()
        """A storage may end anywhere, so its size waits here."""

    def stats(self) -> list[Stat]:
        return [stat for x in (self.owned, *self.active.values()) for stat in (x.count, x.bytes)]


_cache, _lock = _Cache(), threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _settled() -> Iterator[_Cache]:
    with _lock:
        while _cache.returned:
            size = _cache.returned.popleft()
            _cache.active[size].add(size, -1)
            _cache.idle[size] += 1
        yield _cache


def _claim(storage: UntypedStorage) -> None:
    if not storage.nbytes():
        return
    size = 1 << (storage.nbytes() - 1).bit_length()
    with _settled() as cache:
        if cache.idle[size]:
            cache.idle[size] -= 1
        else:
            cache.owned.add(size, 1)
        cache.active[size].add(size, 1)
    weakref.finalize(storage, cache.returned.append, size)


pinned.listeners.append(_claim)


def host_empty_cache() -> None:
    with _settled() as cache:
        for size, count in cache.idle.items():
            cache.owned.add(size, -count)
        cache.idle.clear()


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """As in torch, an active peak is the sum of each size's peak. No driver is called, so the times are 0."""

    def figures(*stats: Stat) -> dict[str, int]:
        return {field: sum(getattr(stat, field) for stat in stats) for field in FIELDS}

    with _settled() as cache:
        blocks, times = cache.owned.count, dict.fromkeys(("total", "max", "min", "avg"), 0)
        return {
            "num_host_alloc": blocks.allocated,
            "num_host_free": blocks.freed,
            "allocations": figures(blocks),
            "allocated_bytes": figures(cache.owned.bytes),
            "active_requests": figures(*(x.count for x in cache.active.values())),
            "active_bytes": figures(*(x.bytes for x in cache.active.values())),
            "host_alloc_time": times | {"count": blocks.allocated},
            "host_free_time": times | {"count": blocks.freed},
        }


def reset_peak_host_memory_stats() -> None:
    with _settled() as cache:
        for stat in cache.stats():
            stat.peak = stat.current


def reset_accumulated_host_memory_stats() -> None:
    with _settled() as cache:
        for stat in cache.stats():
            stat.allocated = stat.freed = 0
