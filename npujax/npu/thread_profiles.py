"""Profiles of other threads. Only torch's older profiler can run in several, so its events join the trace later."""

from __future__ import annotations

import gzip
import json
import os
import threading
import time
import warnings
from typing import Any

import torch
from torch.autograd import profiler_legacy

_running: dict[int, tuple[Any, int]] = {}
"""For each thread, its profiler and the time at which that started."""


def start(**options: bool) -> None:
    if torch.autograd._profiler_enabled():
        warnings.warn("This thread is being profiled already", stacklevel=3)
        return
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        profiler = profiler_legacy.profile(**options)
    _running[threading.get_ident()] = profiler, time.time_ns()
    profiler.__enter__()


def stop() -> list[Any]:
    """The thread's events, with times in microseconds since the epoch."""
    if threading.get_ident() not in _running:
        warnings.warn("This thread has not called enable_profiler_in_child_thread", stacklevel=3)
        return []
    profiler, started = _running.pop(threading.get_ident())
    profiler.__exit__(None, None, None)
    for event in profiler.function_events:
        event.thread = threading.get_native_id()
        shift(event, started)
    return profiler.function_events


def are_running() -> bool:
    return bool(_running)


def shift(event: Any, nanoseconds: int) -> None:
    event.time_range.start += nanoseconds / 1000
    event.time_range.end += nanoseconds / 1000


def add_to_trace(path: str, events: list[Any], started: int) -> None:
    """The events' times count from `started`."""
    opened: Any = gzip.open if path.endswith(".gz") else open
    with opened(path, "rt") as file:
        trace = json.load(file)
    offset = (started - trace["baseTimeNanoseconds"]) / 1000
    trace["traceEvents"] += [
        {
            **{"ph": "X", "cat": "cpu_op", "name": event.name, "pid": os.getpid(), "tid": event.thread},
            **{"ts": offset + event.time_range.start, "dur": event.time_range.elapsed_us()},
            "args": {"Input Dims": event.input_shapes} if event.input_shapes else {},
        }
        for event in events
    ]
    with opened(path, "wt") as file:
        json.dump(trace, file)
