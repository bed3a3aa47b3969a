"""Each device's memory: the account that storages claim it from, and made-up addresses for them.

Placing and freeing a block takes a third as long as recording an op, and a destructor may run in the middle of
anything. So frees, and small allocations that cannot fail, only go into a log. It is played when its outcome matters.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from npujax.backend import timelines
from npujax.config import settings
from npujax.runtime.interrupts import Deferred
from npujax.tensor import allocator_options
from npujax.tensor.allocator import LARGEST_SMALL, SMALL_SEGMENT, Allocator, Claim
from npujax.tensor.geometry import Geometry
from npujax.tensor.watch import watch

MAX_LOG = 1 << 15
_SURELY_SMALL = LARGEST_SMALL - 512
_ALIGNMENT = 512
_next_address = 1 << 62  # No process can map these addresses, so a stray read cannot go unnoticed.


class Auditor(Protocol):
    """`npujax check`, under which memory does not run out."""

    def note(self, geometry: Geometry, earlier: Any) -> Any:
        """What to remember of an allocation. `earlier` is the note of the one that it replaces."""

    def follow(self, memory: Memory) -> None: ...

    def ran_out(self, memory: Memory, claim: Claim) -> None: ...


auditor: Auditor | None = None


class Pieces:
    """The allocations made by the pieces of an op that is one kernel on a card. Only those that outlive it count."""

    __slots__ = ("claims", "open")

    def __init__(self) -> None:
        self.claims: dict[Claim, Account] = {}
        self.open = 0
        """How many ops are under way that torch splits before they reach a kernel."""

    def book(self) -> None:
        while self.claims:
            for claim in list(self.claims):
                if (account := self.claims.pop(claim, None)) is not None:
                    account.book(claim)


pieces = Pieces()


class Account:
    """By itself it has no limit and counts nothing, which suits storages that only serve to work out a plan."""

    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("npu", index)

    def claim(self, nbytes: int, geometry: Geometry, earlier: Any = None, is_piece: bool = False) -> Claim:
        claim, call = Claim(), watch.call
        claim.nbytes, claim.block, claim.is_booked = nbytes, None, False
        claim.stream = (timelines.current(self.index) if call is None else call[1]).number
        claim.note = None if auditor is None else auditor.note(geometry, earlier)
        if nbytes and is_piece:
            pieces.claims[claim] = self
        elif nbytes:
            self.book(claim)
        return claim

    def book(self, claim: Claim) -> None:
        pass

    def release(self, claim: Claim) -> None:
        pieces.claims.pop(claim, None)


class Memory(Account):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._settings = settings.current()
        self._allocator = Allocator(self._settings.chip, allocator_options.from_environment())
        self._log: deque[Claim] = deque()
        """Each claim is there once for its allocation, and once more for its end."""
        self._patience = 0
        """How long the log may get before an allocation could fail, or somebody would miss it."""
        self._lock, self._is_open = threading.RLock(), False
        self._has_run_out = False  # Under an auditor. From then on, the chip has no limit.
        self.history: Any = None
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]
        if auditor is not None:
            auditor.follow(self)

    def book(self, claim: Claim) -> None:
        log = self._log
        if (
            claim.nbytes <= _SURELY_SMALL
            and len(log) < self._patience
            and settings.current() is self._settings
        ):
            log.append(claim)
        else:
            self._book_now(claim)
        claim.is_booked = True

    def release(self, claim: Claim) -> None:
        """Safe in a destructor, on any thread."""
        if not claim.is_booked:
            pieces.claims.pop(claim, None)
            return
        claim.is_booked = False
        if self.history is not None:
            self.history.note_release(claim)
        self._log.append(claim)

    @contextlib.contextmanager
    def allocator(self) -> Iterator[Allocator]:
        """The allocator, up to date, for the block alone to read or change."""
        with self._lock, Deferred():
            if self._is_open:  # The garbage collector has run somebody's finalizer.
                yield self._allocator
                return
            self._is_open, allocator = True, self._allocator
            try:
                self._play()
                self._settings = settings.current()
                if self._settings.chip is not allocator.chip:
                    allocator.configure(self._settings.chip, allocator.options)
                yield allocator
            finally:
                room = (allocator.limit - allocator.reserved.current) // SMALL_SEGMENT
                is_watched = allocator.listeners or allocator.route
                self._is_open, self._patience = False, 0 if is_watched else min(room, MAX_LOG)

    def _book_now(self, claim: Claim) -> None:
        with self._lock:
            if self._is_open:
                return self._log.append(claim)
            with self.allocator() as allocator:
                if allocator.allocate(claim, regardless=self._has_run_out):
                    return
                if auditor is None:
                    raise self._refusal(claim.nbytes)
                self._has_run_out = True
                auditor.ran_out(self, claim)
                allocator.allocate(claim, regardless=True)

    def _play(self) -> None:
        log, allocator = self._log, self._allocator
        events = [log.popleft() for _ in range(len(log))]
        for claim in self._thinned(events) if len(events) >= MAX_LOG // 8 else events:
            if claim.block is not None:
                allocator.free(claim, claim.block)
            elif not allocator.allocate(claim):  # The chip has been swapped for a smaller one.
                allocator.allocate(claim, regardless=True)

    def _thinned(self, events: list[Claim]) -> list[Claim]:
        """Without the small blocks that came and went on one side of the peak, which only the totals count."""
        rounded = self._allocator.rounded
        births: dict[Claim, int] = {}
        deaths: dict[Claim, int] = {}
        level = peak = top = 0
        for time, claim in enumerate(events):
            if claim.block is not None:
                level -= claim.block.size
            elif claim in births:
                deaths[claim] = time
                level -= rounded(claim.nbytes)
            else:
                births[claim] = time
                level += rounded(claim.nbytes)
                if level > peak:
                    peak, top = level, time
        brief = {claim for claim, time in deaths.items() if time < top or births[claim] > top}
        sizes, stats = [claim.nbytes for claim in brief], self._allocator.stats["small_pool"]
        stats["allocation"].add_and_remove(len(sizes))
        stats["requested_bytes"].add_and_remove(sum(sizes))
        stats["allocated_bytes"].add_and_remove(sum(map(rounded, sizes)))
        return [claim for claim in events if claim not in brief]

    def _refusal(self, nbytes: int) -> torch.OutOfMemoryError:
        allocator = self._allocator
        chip, allocated = allocator.chip, allocator.allocated.current
        share = f", this process may use {readable(allocator.limit)}" if allocator.fraction < 1 else ""
        return torch.OutOfMemoryError(
            f"NPU out of memory. Tried to allocate {readable(nbytes)} ({self.device}, an {chip.name}, has "
            f"{readable(chip.memory)}{share}, {readable(allocated)} is allocated, and the allocator holds "
            f"another {readable(allocator.reserved.current - allocated)} that it cannot use for this)"
        )


scratch = Account
memory_of = functools.cache(Memory)


def address(nbytes: int) -> int:
    global _next_address
    start, _next_address = _next_address, _next_address + (nbytes // _ALIGNMENT + 1) * _ALIGNMENT
    return start if nbytes else 0


def align(boundary: int) -> None:
    """Make the next address a multiple of this, unless it is 0."""
    global _next_address
    _next_address += -_next_address % math.lcm(boundary or 1, _ALIGNMENT)


def readable(nbytes: float) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes:.0f} B"
