"""Streams and events. All work joins one queue in the order of the calls, so every wait is already met."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch

from npujax.backend import private
from npujax.npu import devices, graphs

_NPU = int(private.DEVICE_TYPE)
_ids = itertools.count(1)


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Stream:
        identity = identity or {"stream_id": next(_ids), "device_index": devices.index_of(device)}
        self = super().__new__(cls, **{"device_type": _NPU, **identity})  # type: ignore[call-overload]
        self.priority = priority
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        _expect_stream(stream)

    def query(self) -> bool:
        """Recorded work runs only when somebody asks, so asking runs it."""
        self.synchronize()
        return True

    def synchronize(self) -> None:
        devices.synchronize(self.device_index)

    def __enter__(self) -> Stream:
        _current.entered.append(StreamContext(self))
        _current.entered[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        _current.entered.pop().__exit__()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """On a card, a stream that bypasses the host's task queue."""


class Event(torch.Event):
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Event:
        if interprocess:
            raise NotImplementedError(
                "torch.npu.Event: npujax does not model events shared between processes"
            )
        return super().__new__(cls, "npu")

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed = enable_timing
        self._stream: torch.Stream | None = None
        self._reached: float | None = None

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return None if self._stream is None else self._stream.device

    def record(self, stream: torch.Stream | None = None) -> None:
        """An event with timing waits for the work before it, and reads the clock."""
        self._stream, self._reached = current_stream() if stream is None else _expect_stream(stream), None
        if self._timed and not graphs.is_current_stream_capturing():
            self.synchronize()
            self._reached = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        if stream is not None:
            _expect_stream(stream)

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._stream is not None and self._reached is None:
            devices.synchronize(self._stream.device_index)

    def elapsed_time(self, end_event: Event) -> float:  # type: ignore[override]
        """In milliseconds, compiling included."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("Both events must be created with enable_timing=True to measure a time")
        if self._reached is None or end_event._reached is None:
            raise RuntimeError("Both events must be recorded, outside any NPUGraph, to measure a time")
        return (end_event._reached - self._reached) * 1000

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {'uninitialized' if self._stream is None else f'on {self.device}'}>"


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.entered: list[StreamContext] = []


_current = _Current()


def _expect_stream(stream: Any) -> torch.Stream:
    if not isinstance(stream, torch.Stream) or stream.device_type != _NPU:  # type: ignore[attr-defined]
        raise TypeError(f"Expected an npu stream, but got {stream!r}")
    return stream


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0, device_index=devices.index_of(device))


def current_stream(device: Any = None) -> Stream:
    return _current.streams.get(devices.index_of(device)) or default_stream(device)


def set_stream(stream: torch.Stream | None) -> None:
    """Makes the stream's device current too."""
    if stream is None:
        return
    index = _expect_stream(stream).device_index
    devices.select(index)
    is_ours = isinstance(stream, Stream)
    _current.streams[index] = stream if is_ours else Stream(stream_id=stream.stream_id, device_index=index)  # type: ignore[assignment]


class StreamContext:
    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream if stream is None else _expect_stream(stream)

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = current_stream(self.stream.device_index), current_stream()
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for stream in self._before:
                set_stream(stream)


def stream(stream: torch.Stream | None) -> StreamContext:
    """Make a stream current for a `with` block. None changes nothing."""
    return StreamContext(stream)
