"""`MemPool`: segments that the allocator keeps apart from its own.

The rules are those of `NPUCachingAllocator.cpp` and `MemPool::MemPool` in Ascend/pytorch.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from npujax.npu import devices, graphs
from npujax.tensor import snapshots
from npujax.tensor.allocator import Allocator
from npujax.tensor.memory import Memory, memory_of
from npujax.tensor.pools import Pool


class _Share:
    """What one `MemPool` has on one device."""

    def __init__(self, memory: Memory, id: tuple[int, int], lends: bool = False, splits: bool = True) -> None:
        self.memory, self.id, self.lends, self.splits = memory, id, lends, splits
        self.pools: dict[Any, Pool] = {}
        self.thread: int | None = None
        """The one that is allocating from it."""
        with memory.allocator() as allocator:
            _shares[memory] = [*_shares.get(memory, ()), self]
            allocator.route = functools.partial(_route, memory, allocator)

    def like(self, pool: Pool) -> Pool:
        if (key := (self.id, pool.stream, pool.is_small)) not in self.pools:
            self.pools[key] = Pool(pool.stream, pool.is_small)
            self.pools[key].may_split = self.splits
        return self.pools[key]

    def within(self, allocator: Allocator) -> Allocator:
        """The allocator with the same accounts, but with these pools alone."""
        view = copy.copy(allocator)
        view.pools = self.pools
        return view

    def allocate_for(self, thread: int | None) -> None:
        with self.memory.allocator():  # What was allocated before has then been placed.
            self.thread = thread
            _shares[self.memory] = [*(x for x in _shares[self.memory] if x is not self), self]

    def close(self) -> None:
        """Segments that still hold a tensor wait for an `empty_cache`, and nothing new is put in them."""
        with self.memory.allocator() as allocator:
            self.within(allocator).empty_cache()
            allocator.pools = allocator.pools | {key: x for key, x in self.pools.items() if x.segments}
            _shares[self.memory] = [x for x in _shares[self.memory] if x is not self]
            if not _shares[self.memory]:
                allocator.route = None


_shares: dict[Memory, list[_Share]] = {}
"""The last to be entered comes last. A list is replaced and never changed, since `close` is a finalizer."""


def _route(memory: Memory, allocator: Allocator, usual: Pool, size: int) -> Pool:
    for share in reversed(_shares[memory]):
        if share.thread == threading.get_ident():
            return share.like(usual)
    lenders = [share.like(usual) for share in _shares[memory] if share.lends]
    if lenders and allocator.reserved.current + allocator._segment_size(usual, size) > allocator.limit:
        return next((pool for pool in (usual, *lenders) if allocator._best_fit(pool, size)), usual)
    return usual


def segments(memory: Memory, allocator: Allocator) -> list[dict[str, Any]]:
    """Those of the device's live pools, as a snapshot has them."""
    return [
        segment | {"segment_pool_id": share.id}
        for share in _shares.get(memory, ())
        for segment in snapshots.segments(memory.index, share.within(allocator), memory.history)
    ]


class MemPool:
    def __init__(self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        if allocator is not None:
            raise NotImplementedError(
                "MemPool: another allocator needs a real card. XLA owns the memory here"
            )
        memory = memory_of(devices.current_device())
        self._home = _Share(memory, graphs.graph_pool_handle(), use_on_oom, not no_split)
        self._shares = {memory.index: self._home}
        weakref.finalize(self, _close, self._shares).atexit = False

    @property
    def id(self) -> tuple[int, int]:
        return self._home.id

    def use_count(self) -> int:
        return 1 + (self._home.thread is not None)

    def snapshot(self) -> list[dict[str, Any]]:
        from npujax.npu.memory import memory_snapshot

        return memory_snapshot(self.id)


def _close(shares: dict[int, _Share]) -> None:
    for share in shares.values():
        share.close()


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    """Only the calling thread's allocations on that device go to the pool."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"use_mem_pool takes a MemPool, but got {type(pool).__name__}")
    index = devices.index_of(device)
    if index not in pool._shares:
        pool._shares[index] = _Share(memory_of(index), pool.id)
    if (share := pool._shares[index]).thread is not None:
        raise RuntimeError(f"use_mem_pool: the pool {pool.id} is in use on npu:{index} already")
    share.allocate_for(threading.get_ident())
    try:
        yield
    finally:
        share.allocate_for(None)
