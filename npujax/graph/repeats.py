"""Finding the stretch of a run of ops that repeats itself, as the layers of a model or the steps of a loop do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npujax.graph.ir import Op

_PHRASE = 8
"""Periods are guessed from how far apart equal phrases of this many ops lie."""
_GUESSES = 8


class Repeat(NamedTuple):
    """Each op from `start + period` up to `stop` is the op that came a period before it."""

    start: int
    stop: int
    period: int


def _likely_periods(words: np.ndarray) -> list[int]:
    phrases = np.zeros(len(words) - _PHRASE + 1, np.uint64)
    for shift in range(_PHRASE):
        phrases = phrases * np.uint64(0x9E3779B97F4A7C15) + words[shift : shift + len(phrases)]
    order = np.argsort(phrases, kind="stable")
    distances = np.diff(order)[np.diff(phrases[order]) == 0]
    periods, votes = np.unique(distances, return_counts=True)
    # Few phrases of a layer occur only once in it, so a long period needs fewer votes.
    return periods[np.argsort(-votes * np.sqrt(periods), kind="stable")[:_GUESSES]].tolist()


def repeats(ops: Sequence[Op]) -> Iterator[Repeat]:
    """For each of a few likely periods, the longest stretch that has it."""
    if len(ops) <= _PHRASE:
        return
    numbers = {op: number for number, op in enumerate(dict.fromkeys(ops))}
    words = np.fromiter(map(numbers.__getitem__, ops), np.uint64, len(ops))
    for period in _likely_periods(words):
        breaks = np.flatnonzero(np.r_[True, words[:-period] != words[period:], True])
        longest = np.diff(breaks).argmax()
        yield Repeat(int(breaks[longest]), int(breaks[longest + 1]) - 1 + period, period)
