"""Streams and events. All work runs in the order of the calls, and the waits only say what a card would guarantee."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from npujax.backend import lifecycle, private, timelines
from npujax.backend.timelines import Clock, Timeline
from npujax.checks.order import capture, launches, waits
from npujax.compile import queues, replay
from npujax.npu import devices, tuning
from npujax.runtime.recorder import recorder
from npujax.tensor.watch import watch

_NPU = int(private.DEVICE_TYPE)
_IPC_HANDLE = b"npujax event"


def _run_what_is_pending() -> None:
    if lifecycle.loaded.reached:
        recorder.synchronize()


class Stream(private.Stream):
    priority: int
    _timeline: Timeline

    @private.breaks_graphs
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Stream:
        if identity:
            timeline = timelines.numbered(identity["device_index"], identity["stream_id"])
        else:
            timeline = timelines.new(devices.index_of(device))
        identity = {"device_type": _NPU, "device_index": timeline.device, "stream_id": timeline.number}
        self = super().__new__(cls, **identity)  # type: ignore[call-overload]
        self.priority, self._timeline = priority, timeline
        if timeline.handle() is None:
            timeline.handle = weakref.ref(self)
        watch.awake |= bool(timeline.number)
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

    @private.breaks_graphs
    def wait_stream(self, stream: torch.Stream) -> None:
        self._timeline.wait(timeline_of(stream).mark())

    @private.breaks_graphs
    def query(self) -> bool:
        """Recorded work runs only when somebody asks, so asking runs it."""
        waits.learn(self._timeline.mark())
        _run_what_is_pending()
        return True

    @private.breaks_graphs
    def synchronize(self) -> None:
        waits.for_stream("Stream.synchronize", self._timeline)
        _run_what_is_pending()

    set_data_preprocess_stream = tuning.set_data_preprocess_stream

    def __enter__(self) -> Stream:
        _entered.contexts.append(StreamContext(self))
        _entered.contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.contexts.pop().__exit__()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """On a card, a stream that bypasses the host's task queue."""


class ExternalStream(Stream):
    """The stream whose `npu_stream` is this number."""

    @private.breaks_graphs
    def __new__(cls, stream_ptr: int, device: Any = None, **kwargs: Any) -> ExternalStream:
        if not isinstance(stream_ptr, int) or stream_ptr < 0:
            raise TypeError(f"stream_ptr must be the npu_stream of a stream, but got {stream_ptr!r}")
        identity = {"stream_id": stream_ptr, "device_index": devices.index_of(device)}
        return super().__new__(cls, **kwargs, **identity)  # type: ignore[return-value]


class Event(private.Event):
    @private.breaks_graphs
    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Event:
        if interprocess and enable_timing:  # As in `csrc/npu/Event.cpp` of Ascend/pytorch.
            raise RuntimeError("torch.npu.Event: an interprocess event cannot have enable_timing=True")
        return super().__new__(cls, "npu")

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed, self._is_shared = enable_timing, interprocess
        self._device: torch.device | None = None
        self._clock: Clock = {}
        self._reached: float | None = None

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return self._device

    @private.breaks_graphs
    def record(self, stream: torch.Stream | None = None) -> None:
        """An event with timing runs the work before it, and reads the clock."""
        timeline = timeline_of(stream)
        self._device, self._clock, self._reached = torch.device("npu", timeline.device), timeline.mark(), None
        if self._timed and not recorder.capturing:
            _run_what_is_pending()
            self._reached = time.perf_counter()

    @private.breaks_graphs
    def wait(self, stream: torch.Stream | None = None) -> None:
        timeline_of(stream).wait(self._clock)

    @private.breaks_graphs
    def query(self) -> bool:
        self._finish(waits.learn)
        return True

    @private.breaks_graphs
    def synchronize(self) -> None:
        self._finish(lambda clock: waits.for_clock("Event.synchronize", clock))

    def _finish(self, wait: Any) -> None:
        if self._device is not None:
            wait(self._clock)
            if self._reached is None:
                _run_what_is_pending()

    def elapsed_time(self, end_event: Event) -> float:  # type: ignore[override]
        """In milliseconds, compiling included."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("Both events must be created with enable_timing=True to measure a time")
        if self._reached is None or end_event._reached is None:
            raise RuntimeError("Both events must be recorded, outside any NPUGraph, to measure a time")
        for event in (self, end_event):  # Unlike CUDA's, `NPUEvent::elapsed_time` waits for both.
            event.synchronize()
        return (end_event._reached - self._reached) * 1000

    def recorded_time(self) -> int:
        """The host's clock, in microseconds, when the work before the event had finished."""
        if self._reached is None:
            raise RuntimeError("The event must have enable_timing=True, and be recorded outside any NPUGraph")
        self.synchronize()
        return round(self._reached * 1e6)

    def ipc_handle(self) -> bytes:
        """Tensors reach another process as finished copies, so the event leaves that nothing to wait for."""
        if not self._is_shared:
            raise RuntimeError("Only an event with interprocess=True can be sent to another process")
        self._device = self._device or torch.device("npu", devices.index_of(None))
        return _IPC_HANDLE

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Event:  # type: ignore[override]
        if handle != _IPC_HANDLE:
            raise RuntimeError(f"from_ipc_handle takes the result of Event.ipc_handle, but got {handle!r}")
        event = cls(interprocess=True)
        event._device = torch.device("npu", devices.index_of(device))
        return event

    def __repr__(self) -> str:
        state = "uninitialized" if self._device is None else f"on {self._device}"
        return f"<torch_npu.npu.{type(self).__name__} {state}>"


class ExternalEvent(Event):
    """An event for which a captured graph waits at each replay. It stays set until it is reset."""

    @private.breaks_graphs
    def __new__(cls) -> ExternalEvent:
        return super().__new__(cls)  # type: ignore[return-value]

    def __init__(self) -> None:
        super().__init__()
        self._flag = queues.Flag()

    def _set(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        with recorder.lock:
            self._flag.set(self._clock)

    @private.breaks_graphs
    def record(self, stream: torch.Stream | None = None) -> None:
        timeline_of(stream)
        graph = replay.being_captured()
        self._set(stream) if graph is None else graph.add(self._set)

    @private.breaks_graphs
    def wait(self, stream: torch.Stream | None = None) -> None:
        timeline = timeline_of(stream)
        if (graph := replay.being_captured()) is not None:
            graph.add(queues.Wait(self._flag))
        else:
            timeline.wait(self._flag.clock or {})

    @private.breaks_graphs
    def reset(self, stream: torch.Stream | None = None) -> None:
        timeline_of(stream)
        graph = replay.being_captured()
        self._flag.reset() if graph is None else graph.add(self._flag.reset)


@private.breaks_graphs
def for_generic(native: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream | Event:
    """The npu's own, in place of a `torch.Stream` or `torch.Event` that was made with these arguments."""
    if isinstance(native, private.Event):
        return Event(**{name: x for name, x in kwargs.items() if name != "device"})
    if len(args) + len(kwargs) == 3:
        return Stream(stream_id=native.stream_id, device_index=native.device_index)
    device = args[0] if args and "device" not in kwargs else kwargs.get("device")
    return Stream(device, kwargs.get("priority", 0))


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[StreamContext] = []


_entered = _Entered()


@private.breaks_graphs
def timeline_of(stream: Any) -> Timeline:
    """None is the current stream."""
    if stream is None:
        return timelines.current(devices.index_of(None))
    if not isinstance(stream, private.Stream) or stream.device_type != _NPU:  # type: ignore[attr-defined]
        raise TypeError(f"Expected an npu stream, but got {stream!r}")
    return timelines.numbered(stream.device_index, stream.stream_id)


def _stream_of(timeline: Timeline) -> Stream:
    return timeline.handle() or Stream(stream_id=timeline.number, device_index=timeline.device)


@private.breaks_graphs
def default_stream(device: Any = None) -> Stream:
    return _stream_of(timelines.default(devices.index_of(device)))


@private.breaks_graphs
def current_stream(device: Any = None) -> Stream:
    return _stream_of(timelines.current(devices.index_of(device)))


@private.breaks_graphs
def set_stream(stream: torch.Stream | None) -> None:
    """Makes the stream's device current too."""
    if stream is not None:
        timeline = timeline_of(stream)
        devices.select(timeline.device)
        timelines.select(timeline)
        watch.awake |= bool(timeline.number)


def set_stream_by_id(*, stream_id: int, device_index: int, device_type: int) -> None:
    set_stream(private.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type))


class StreamContext:
    def __init__(self, stream_ctx: torch.Stream | None = None, *, stream: torch.Stream | None = None) -> None:
        """The first name is upstream's, and the second is torch's."""
        self.stream = stream if stream_ctx is None else stream_ctx
        if self.stream is not None:
            timeline_of(self.stream)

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


@private.breaks_graphs
def _launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """Call `fn(user_data)` once the stream's earlier work is done. In a capture, each replay does so."""
    timeline = timeline_of(op_stream)
    if not callable(fn):
        raise TypeError(f"_launch_host_func takes a function, but got {fn!r}")

    def run(on: Timeline | None = None) -> None:
        waits.learn((on or timelines.current(timeline.device)).mark())
        fn(user_data)

    if (graph := replay.being_captured()) is not None and capture.includes(timeline):
        graph.defer(launches.new_call("_launch_host_func", timeline), run)
    else:
        run(timeline)
