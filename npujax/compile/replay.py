"""What `torch.npu.NPUGraph` records: an op from the values of some storages to the new values of others."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from npujax.compile.capture import Captured, finish
from npujax.graph import Value
from npujax.runtime.context import Capture
from npujax.runtime.recorder import recorder
from npujax.tensor.storage import Storage


class GraphCapture(Capture):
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
        recorder.synchronize()
        capture = GraphCapture()
        try:
            with recorder.within(capture=capture):
                yield
            self._index = recorder.index
            self._inputs = list(capture.inputs)
            self._outputs = [s for s in capture.before if s.value not in (None, capture.inputs.get(s))]
            results = [storage.current() for storage in self._outputs]
            self.captured = finish("npu_graph", capture, list(capture.inputs.values()), results)
        finally:
            for storage, value in list(capture.before.items()):
                storage.assign(value if value is not None and value.type == storage.type else None)

    def __call__(self) -> None:
        with recorder.on(self._index):
            op = self.captured.op
            stored = [storage.type for storage in self._inputs + self._outputs]
            if stored != [*op.operands[: len(self._inputs)], *op.results]:
                raise RuntimeError("NPUGraph.replay: a captured tensor has since been resized or recast")
            recorder.submit()
            values = self.captured.record([storage.current() for storage in self._inputs])
            for storage, value in zip(self._outputs, values):
                storage.assign(storage.or_unchanged(value, storage.geometry, 0))
            recorder.submit()
