"""A quick look for the next fault, which is all that most steps of the search for a remedy need."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from npujax.config import settings
from npujax.parity.records import FAULTS, Finding, first_fault
from npujax.parity.runs.program import Program
from npujax.parity.runs.trial import one_run
from npujax.parity.shadowing.calls import Call
from npujax.parity.shadowing.shadow import Shadow
from npujax.parity.shadowing.sites import Sites

MARGIN = 32
"""A remedy takes away casts, and so moves the ops behind it to lower numbers."""


class _Scout(Shadow):
    """Shadows only the ops from number `start` to the first fault. The rest just run."""

    def __init__(self, sites: Sites, start: int) -> None:
        super().__init__(sites)
        self._to_skip = start

    def intercept(self, call: Call) -> Any:
        # A fault in backward is not final, since a GradScaler may yet excuse it.
        if self.rows and self.rows[-1].status in FAULTS and not self.rows[-1].site.backward:
            return call()
        if self._to_skip and call.computes_on_npu:
            self._to_skip -= 1
            return call()
        return super().intercept(call)


def next_fault(program: Program, sound_ops: int) -> Finding | None:
    """The first op with a fault of its own, if this many are taken on trust. None proves nothing."""
    start = max(sound_ops - MARGIN, 0)
    with one_run():
        instance = program.instance("npu")
        sites = Sites(instance.roots)
        scout = _Scout(sites, start)
        try:
            with settings.Change(mode="eager"), sites.following(), scout:
                instance.run()
        except Exception as error:
            return first_fault(scout.rows) or scout.failure(error)
    found = first_fault(scout.rows)
    if found is None or found.row is None:
        return found
    return replace(found, row=replace(found.row, index=start + found.row.index))
