"""Finding the op behind a fault that shows only in graph mode.

Looking at every result would end each graph after one op, and the fault with it. So the program is run again
with only its first ops in one graph, and their number is bisected.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npujax.backend import private
from npujax.config import settings
from npujax.parity.measures import measure
from npujax.parity.records import Row
from npujax.parity.shadowing.calls import Call, Interceptor
from npujax.runtime.recorder import recorder

WINDOW = 32
"""A graph may go wrong at an op only once later ones have joined it. This many are looked at."""


class _Prefix(Interceptor):
    """Graph mode up to the op `last`, and eager mode from there. It keeps what `watched` ops write."""

    def __init__(self, last: int, watched: range = range(0)) -> None:
        super().__init__()
        self._last, self._watched, self._count = last, watched, 0
        self._kept: dict[int, list[Tensor]] = {}

    def intercept(self, call: Call) -> Any:
        if not call.computes_on_npu:
            return call()
        index, self._count = self._count, self._count + 1
        with settings.Change(mode="graph" if index <= self._last else "eager"):
            returned = call()
            if index in self._watched:
                self._kept[index] = [x.clone() for x in call.written(returned)]
        if index == self._last:
            recorder.submit()
        return returned

    def results(self, index: int) -> list[Tensor]:
        with private.unobserved():
            return [x.cpu() for x in self._kept.get(index, ())]


def locate(
    rows: list[Row],
    run: Callable[[Interceptor], dict[str, Tensor]],
    difference: Callable[[dict[str, Tensor]], str | None],
) -> Row | None:
    last = bisect.bisect_left(range(len(rows)), True, key=lambda i: difference(run(_Prefix(i))) is not None)
    if last == len(rows):
        return None
    watched = range(max(last - WINDOW, 0), last + 1)
    fused, apart = _Prefix(last, watched), _Prefix(-1, watched)
    run(fused)
    run(apart)
    for index in watched:
        pairs = zip(fused.results(index), apart.results(index))
        if any(measure(*pair).error > 2 * rows[index].limit for pair in pairs):
            return rows[index]
    return rows[last]
