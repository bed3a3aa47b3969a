"""Segments, the blocks that they are cut into, and the pools in which free blocks wait."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


def round_up(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit


@dataclass(eq=False, slots=True)
class Block:
    """A run of addresses in a segment. It is free if it is mapped and nothing has claimed it."""

    pool: Pool
    address: int
    size: int
    page: int = 0
    """The unit in which an expandable segment gets memory for its addresses. 0 in any other segment."""
    mapped: bool = True
    claim: Any = None
    before: Block | None = None
    after: Block | None = None
    idle_since: int = 0

    @property
    def is_whole(self) -> bool:
        return self.before is None and self.after is None

    def cut(self, size: int) -> Block:
        """Keep the first `size` bytes, and return the rest."""
        rest = Block(
            self.pool, self.address + size, self.size - size, self.page, self.mapped, None, self, self.after
        )
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb(self, after: Block) -> None:
        self.size, self.after = self.size + after.size, after.after
        if after.after is not None:
            after.after.before = self

    def onwards(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.after


class Pool:
    """The small or the large segments of one stream."""

    def __init__(self, stream: int, is_small: bool) -> None:
        self.stream, self.is_small, self.may_split = stream, is_small, True
        self.name = "small_pool" if is_small else "large_pool"
        self.segments: dict[int, Block] = {}
        """The first block of each, by its address. A merge keeps the earlier block, so it stays the first."""
        self.free: list[tuple[int, int, Block]] = []
        """Sorted by size and address."""
        self.unmapped: set[Block] = set()
        self.searches = 0
        self.fragments = self.fragment_bytes = 0
        """The free blocks that cannot be released, because the rest of their segment is in use."""

    def add(self, block: Block) -> None:
        if not block.mapped:
            return self.unmapped.add(block)
        bisect.insort(self.free, (block.size, block.address, block))
        block.idle_since = self.searches
        if not (block.page or block.is_whole):
            self.fragments += 1
            self.fragment_bytes += block.size

    def remove(self, block: Block) -> None:
        if not block.mapped:
            return self.unmapped.remove(block)
        del self.free[bisect.bisect_left(self.free, (block.size, block.address))]
        if not (block.page or block.is_whole):
            self.fragments -= 1
            self.fragment_bytes -= block.size

    def merge(self, block: Block) -> Block:
        """Add a block, joined with those of its neighbours that are in the same state."""
        before, after = block.before, block.after
        if after is not None and after.claim is None and after.mapped == block.mapped:
            self.remove(after)
            block.absorb(after)
        if before is not None and before.claim is None and before.mapped == block.mapped:
            self.remove(before)
            before.absorb(block)
            block = before
        self.add(block)
        return block

    def at_least(self, size: int) -> Iterator[Block]:
        """The free blocks that are large enough, smallest first."""
        for position in range(bisect.bisect_left(self.free, (size,)), len(self.free)):
            yield self.free[position][2]
