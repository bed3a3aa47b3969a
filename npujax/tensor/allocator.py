"""Where torch_npu's caching allocator would put each allocation. It moves no memory, and only keeps accounts.

The sizes and the order of the decisions are those of Ascend/pytorch's `NPUCachingAllocator.cpp`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from npujax.config.chips import IDEAL, Chip
from npujax.tensor.allocator_options import MIB, Options
from npujax.tensor.pools import Block, Pool, round_up

LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
_SMALLEST = 512
_PADDING = 32
_OWN_SEGMENT = 10 * MIB
"""A block of this size gets a segment of its own size, in steps of `_STEP`."""
_STEP = 2 * MIB
POOLS = ("all", "small_pool", "large_pool")
_POOLED = (
    *("allocation", "allocated_bytes", "requested_bytes", "segment", "reserved_bytes"),
    *("inactive_split", "inactive_split_bytes"),
)
_COUNTERS = (
    *("num_alloc_retries", "num_ooms", "num_oom_rejections"),
    *("num_sync_all_streams", "num_device_alloc", "num_device_free"),
)


class Claim:
    """One allocation. Each op makes one, so there is no `__init__` to call."""

    __slots__ = ("block", "is_booked", "nbytes", "note", "stream")

    nbytes: int
    stream: int
    block: Block | None
    is_booked: bool
    """Whether an account has been told of it, and so has to be told of its end."""
    note: Any
    """What `npujax check` knows of it."""


Listener = Callable[[str, int, int, Claim | None, int], None]
"""Told of an action as a snapshot names it, an address, a size, the claim if there is one, and a stream."""


class Stat:
    __slots__ = ("allocated", "current", "freed", "peak", "total")

    def __init__(self, total: Stat | None = None) -> None:
        self.current = self.peak = self.allocated = self.freed = 0
        self.total = total

    def add(self, amount: int) -> None:
        stat: Stat | None = self
        while stat is not None:
            stat.current += amount
            if amount < 0:
                stat.freed -= amount
            else:
                stat.allocated += amount
                if stat.current > stat.peak:
                    stat.peak = stat.current
            stat = stat.total

    def add_and_remove(self, amount: int) -> None:
        """For what came and went without making a peak."""
        self.allocated += amount
        self.freed += amount
        if self.total is not None:
            self.total.add_and_remove(amount)


def block_size(chip: Chip, options: Options, nbytes: int) -> int:
    if chip is IDEAL:
        return nbytes
    size = nbytes if chip.family == "950" else nbytes + _PADDING
    divisions = options.divisions(size)
    if divisions > 1 and size > _SMALLEST * divisions:
        return round_up(size, (1 << size.bit_length() - 1) // divisions)
    return round_up(size, _SMALLEST)


class Allocator:
    def __init__(self, chip: Chip, options: Options) -> None:
        self.pools: dict[tuple[int, bool], Pool] = {}
        self.listeners: list[Listener] = []
        self.route: Callable[[Pool, int], Pool] | None = None  # Set while there is a `MemPool`.
        totals = {name: Stat() for name in _POOLED}
        self.stats = {"all": totals} | {pool: {k: Stat(x) for k, x in totals.items()} for pool in POOLS[1:]}
        self.allocated, self.reserved = totals["allocated_bytes"], totals["reserved_bytes"]
        self.oversize = {"oversize_allocations": Stat(), "oversize_segments": Stat()}
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self.fraction = options.per_process_memory_fraction
        self._oversize_blocks: set[tuple[str, int]] = set()
        self._next_address = 1 << 44
        self.configure(chip, options)

    def configure(self, chip: Chip, options: Options) -> None:
        self.chip, self.options, self.max_split = chip, options, options.max_split_size_mb * MIB
        self.rounded = functools.lru_cache(maxsize=4096)(functools.partial(block_size, chip, options))

    @property
    def limit(self) -> int:
        return int(self.chip.memory * self.fraction)

    def allocate(self, claim: Claim, *, regardless: bool = False) -> bool:
        """Whether there was room. With `regardless`, the chip has no limit."""
        size = self.rounded(claim.nbytes)
        key = claim.stream, size <= LARGEST_SMALL
        pool = self.pools.get(key) or self.pools.setdefault(key, Pool(*key))
        pool = self.route(pool, size) if self.route else pool
        fragments = pool.fragments, pool.fragment_bytes
        block = self._best_fit(pool, size)
        if block is None:
            if (
                block := self._grow(pool, size, regardless) if regardless else self._make_room(pool, size)
            ) is None:
                self.counters["num_ooms"] += 1
                self._tell("oom", 0, size, None, pool.stream)
                return False
        else:
            pool.remove(block)
        block = self._trim(block, size)
        block.claim, claim.block = claim, block
        self._count(block, claim, 1)
        self._count_fragments(pool, *fragments)
        if self.listeners:
            self._tell("alloc", block.address, block.size, claim, pool.stream)
        return True

    def free(self, claim: Claim, block: Block) -> None:
        pool, address, size = block.pool, block.address, block.size
        fragments = pool.fragments, pool.fragment_bytes
        self._count(block, claim, -1)
        block.claim = claim.block = None
        pool.merge(block)
        self._count_fragments(pool, *fragments)
        if self.listeners:
            self._tell("free_completed", address, size, claim, pool.stream)

    def empty_cache(self) -> None:
        self.counters["num_sync_all_streams"] += 1
        for pool in self.pools.values():
            for block in list(pool.at_least(0)):
                if block.page:
                    self._unmap(block)
                elif block.is_whole:
                    self._release(block)

    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        pool.searches += 1
        blocks = pool.at_least(size)
        best = next(blocks, None)
        if best is not None and best.page:
            if not self.options.expandable_segments:
                best = next((block for block in blocks if not block.page), None)
            else:  # A block that could grow counts as that large, so that it is the last to be used.
                for block in blocks:
                    if not best.page or _reach(block) >= _reach(best):
                        break
                    best = block
        slack = self.options.max_non_split_rounding_mb * MIB
        is_wasteful = best and best.size >= (self.max_split if size < self.max_split else size + slack)
        return None if is_wasteful else best

    def _trim(self, block: Block, size: int) -> Block:
        """Give back what the allocation does not need, if that is worth keeping."""
        pool, expandable = block.pool, self.options.expandable_segments
        if expandable and size >= _STEP and (unit := self.options.base_addr_aligned_kb << 10):
            gap = -block.address % unit
            if 0 < gap <= block.size - size:
                skipped, block = block, block.cut(gap)
                pool.add(skipped)
        spare = block.size - size
        if self.chip is IDEAL:
            splits = spare > 0
        elif pool.is_small or expandable:
            splits = spare >= _SMALLEST
        else:
            splits = size < self.max_split and spare > LARGEST_SMALL
        if splits and pool.may_split:
            pool.add(block.cut(size))
        return block

    def _make_room(self, pool: Pool, size: int) -> Block | None:
        """Ask for more memory, giving up more of the cache each time that there is none."""
        if self.fraction < 1 and self.options.garbage_collection_threshold:
            self._collect_garbage()
        if self.options.throw_on_npumalloc_oom and self.fraction == 1:
            allowed = self.options.per_process_memory_fraction * self.chip.memory
            if self.reserved.current + self._segment_size(pool, size) > allowed:
                self.counters["num_oom_rejections"] += 1
                return None
        if block := self._grow(pool, size):
            return block
        if self._release_oversize(pool, size) and (block := self._grow(pool, size)):
            return block
        self.empty_cache()
        self.counters["num_alloc_retries"] += 1
        return self._grow(pool, size)

    def _segment_size(self, pool: Pool, size: int) -> int:
        if pool.is_small:
            return SMALL_SEGMENT
        if self.options.page_size:
            return round_up(size, self.options.page_size)
        return self.options.large_segment_size_mb * MIB if size < _OWN_SEGMENT else round_up(size, _STEP)

    def _grow(self, pool: Pool, size: int, regardless: bool = False) -> Block | None:
        """A block of new memory, which is not among the pool's free ones."""
        wanted, expandable = self._segment_size(pool, size), self.options.expandable_segments
        if (
            not regardless
            and (self.fraction < 1 or not expandable)
            and self.reserved.current + wanted > self.limit
        ):
            return None
        if expandable:
            return self._expand(pool, size, regardless)
        block = self._new_segment(pool, wanted, page=0)
        self.stats[pool.name]["segment"].add(1)
        self._count_oversize("oversize_segments", block, 1)
        self._reserve("segment_alloc", block, 1)
        return block

    def _new_segment(self, pool: Pool, size: int, page: int) -> Block:
        address = round_up(self._next_address, page or _STEP)
        pool.segments[address] = block = Block(pool, address, size, page, mapped=not page)
        self._next_address = address + size
        return block

    def _expand(self, pool: Pool, size: int, regardless: bool) -> Block | None:
        """Map pages at the lowest addresses where they make a free block of this size."""
        holes = sorted(pool.unmapped, key=lambda hole: hole.address)
        starts = (hole.before if hole.before and hole.before.claim is None else hole for hole in holes)
        block = next((start for start in starts if _has_addresses(start, size)), None)
        if block is None:
            options = self.options
            large = (
                options.segment_size_mb
                if options.large_segment_size_mb == 20
                else options.large_segment_size_mb
            )
            page = SMALL_SEGMENT if pool.is_small else options.page_size or large * MIB
            pool.add(
                block := self._new_segment(pool, round_up(max(self.chip.memory * 9 // 8, size), page), page)
            )
        while not block.mapped or block.size < size:
            hole, missing = (block.after, size - block.size) if block.mapped else (block, size)
            assert hole is not None
            wanted = min(hole.size, round_up(missing, hole.page))
            if not regardless and self.reserved.current + wanted > self.chip.memory:
                return None
            pool.remove(hole)
            if wanted < hole.size:
                pool.add(hole.cut(wanted))
            hole.mapped = True
            self._reserve("segment_map", hole, 1)
            block = pool.merge(hole)
        pool.remove(block)
        return block

    def _unmap(self, block: Block) -> None:
        """Give up the pages that lie wholly inside a free block."""
        pool, lead = block.pool, -block.address % block.page
        size = (block.size - lead) // block.page * block.page
        if size <= 0:
            return
        pool.remove(block)
        if lead:
            kept, block = block, block.cut(lead)
            pool.add(kept)
        if size < block.size:
            pool.add(block.cut(size))
        block.mapped = False
        self._reserve("segment_unmap", block, -1)
        pool.merge(block)

    def _release(self, block: Block) -> None:
        block.pool.remove(block)
        del block.pool.segments[block.address]
        self.stats[block.pool.name]["segment"].add(-1)
        self._count_oversize("oversize_segments", block, -1)
        self._reserve("segment_free", block, -1)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Release one block that is too large to be split and large enough, or else the largest few."""
        blocks = [block for block in pool.at_least(self.max_split) if block.is_whole]
        missing = max(size, self.max_split)
        for block in [block for block in blocks if block.size >= missing] or reversed(blocks):
            self._release(block)
            if (missing := missing - block.size) <= 0:
                return True
        return False

    def _collect_garbage(self) -> None:
        """Release the large segments that have been idle for longer than most, down to the threshold."""
        threshold = self.options.garbage_collection_threshold * self.limit
        ages = {
            block: pool.searches - block.idle_since
            for pool in self.pools.values()
            for block in pool.at_least(0)
            if block.is_whole and not pool.is_small
        }
        while ages and self.reserved.current > threshold:
            mean = sum(ages.values()) / len(ages)
            for block in [block for block, age in ages.items() if age >= mean]:
                del ages[block]
                self._release(block)

    def _reserve(self, action: str, block: Block, sign: int) -> None:
        self.stats[block.pool.name]["reserved_bytes"].add(sign * block.size)
        self.counters["num_device_alloc" if sign > 0 else "num_device_free"] += 1
        self._tell(action, block.address, block.size, None, block.pool.stream)

    def _count(self, block: Block, claim: Claim, sign: int) -> None:
        stats = self.stats[block.pool.name]
        stats["allocation"].add(sign)
        stats["allocated_bytes"].add(sign * block.size)
        stats["requested_bytes"].add(sign * claim.nbytes)
        if self._oversize_blocks or block.size >= self.max_split:
            self._count_oversize("oversize_allocations", block, sign)

    def _count_fragments(self, pool: Pool, before: int, bytes_before: int) -> None:
        stats = self.stats[pool.name]
        if pool.fragments != before:
            stats["inactive_split"].add(pool.fragments - before)
        stats["inactive_split_bytes"].add(pool.fragment_bytes - bytes_before)

    def _count_oversize(self, name: str, block: Block, sign: int) -> None:
        """The blocks are remembered, since what is oversize can change while they live."""
        key = name, block.address
        if block.size >= self.max_split if sign > 0 else key in self._oversize_blocks:
            self._oversize_blocks ^= {key}
            self.oversize[name].add(sign)

    def _tell(self, action: str, address: int, size: int, claim: Claim | None, stream: int) -> None:
        for listener in self.listeners:
            listener(action, address, size, claim, stream)


def _reach(block: Block) -> int:
    return block.size + (block.after.size if block.after and not block.after.mapped else 0)


def _has_addresses(start: Block, size: int) -> bool:
    for block in start.onwards():
        if block.claim is not None:
            break
        if (size := size - block.size) <= 0:
            return True
    return False
