"""Counters of what the device has done."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Metrics:
    compiles: int = 0
    """XLA programs built."""
    executions: int = 0
    """XLA programs run."""
    fallbacks: Counter[str] = field(default_factory=Counter)
    """Calls that left the XLA device for the CPU, by op name."""
    reruns: int = 0
    """Graphs that failed as one program, and were run again op by op."""
    cache_hits: int = 0
    """XLA programs loaded from the cache on disk, and so not built."""


counters = Metrics()


def metrics() -> Metrics:
    """A snapshot of the counters since the process began. Taking it runs nothing."""
    return copy.deepcopy(counters)
