"""Capturing a stretch of work once, and replaying it on whatever its tensors then hold."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from npujax.backend import devices
from npujax.compile.replay import GraphCapture, Replay
from npujax.runtime.recorder import recorder

_pools = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """XLA plans each program's memory, so a pool is only a token."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return isinstance(recorder.context.capture, GraphCapture)


class NPUGraph:
    def __init__(self) -> None:
        self._replay: Replay | None = None
        self.auto_dispatch_capture = False
        self._pool = graph_pool_handle()
        self._open: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def _capture(self, pool: tuple[int, int] | None) -> Iterator[None]:
        if is_current_stream_capturing() or self._replay is not None:
            raise RuntimeError("NPUGraph: a capture is under way, or this graph has one and needs reset()")
        devices.init()
        replay = Replay()
        with replay.capturing():
            yield
        self._replay, self._pool = replay, pool or self._pool

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        (stack := contextlib.ExitStack()).enter_context(self._capture(pool))
        self._open = stack

    def capture_end(self) -> None:
        stack, self._open = self._open, None
        if stack is None:
            raise RuntimeError("NPUGraph.capture_end: there was no capture_begin")
        stack.close()

    def replay(self) -> None:
        if self._replay is None:
            raise RuntimeError("NPUGraph.replay: nothing has been captured")
        self._replay()

    def update(self, cpu_update_input: Any) -> None:
        if not self.auto_dispatch_capture:
            raise RuntimeError(
                "NPUGraph.update needs a graph that was captured with auto_dispatch_capture=True"
            )
        raise NotImplementedError("NPUGraph.update is not modelled by npujax: capture the graph again")

    def reset(self) -> None:
        self._replay = None

    def pool(self) -> tuple[int, int]:
        return self._pool


def graph(
    npu_graph: NPUGraph,
    pool: tuple[int, int] | None = None,
    stream: Any = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> contextlib.AbstractContextManager[None]:
    """Capture the work of a `with` block into `npu_graph`."""
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    return npu_graph._capture(pool)


def make_graphed_callables(callables: Any, sample_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Graph mode records and replays every call anyway, so the callables serve as they are."""
    return callables
