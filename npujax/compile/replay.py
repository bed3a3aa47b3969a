"""What `torch.npu.NPUGraph` records: an op from the values of some storages to the new values of others."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from npujax.compile.capture import Capture, Captured
from npujax.graph import Value
from npujax.runtime.stream import stream
from npujax.tensor.storage import Storage


class _Recorder(Capture):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Storage, Value] = {}
        self.before: weakref.WeakKeyDictionary[Storage, Value | None] = weakref.WeakKeyDictionary()

    def touch(self, storage: Storage, *, reading: bool) -> None:
        if storage in self.before:
            return
        self.before[storage] = storage.value
        if reading:
            self.inputs[storage] = Value(storage.type)
            storage.assign(self.inputs[storage])

    def refuse_read(self) -> BaseException:
        return RuntimeError(
            "an NPUGraph is being captured, so nothing has a value yet: reading one, a data-dependent "
            "shape and a CPU fallback are not permitted until the capture ends"
        )


class Replay:
    """Capturing runs nothing, as on a card: results hold no values until the first replay."""

    captured: Captured

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        stream.synchronize()
        recorder = _Recorder()
        try:
            with stream.capture(recorder):
                Storage.observer = recorder.touch
                yield
            self._index = stream.index
            self._inputs = list(recorder.inputs)
            self._outputs = [s for s in recorder.before if s.value not in (None, recorder.inputs.get(s))]
            results = [storage.current() for storage in self._outputs]
            self.captured = recorder.finish("npu_graph", list(recorder.inputs.values()), results).packed()
        finally:
            Storage.observer = None
            for storage, value in list(recorder.before.items()):
                storage.assign(value if value is not None and value.type == storage.type else None)

    def __call__(self) -> None:
        with stream.on(self._index):
            op = self.captured.op
            stored = [storage.type for storage in self._inputs + self._outputs]
            if stored != [*op.operands[: len(self._inputs)], *op.results]:
                raise RuntimeError("NPUGraph.replay: a captured tensor has since been resized or recast")
            stream.submit()
            values = self.captured.record([storage.current() for storage in self._inputs])
            for storage, value in zip(self._outputs, values):
                storage.assign(storage.guarded(value, storage.geometry, 0))
            stream.submit()
