"""Exchanges under way.

Data moves on a background thread, but results reach the device only on the thread that waits for them. So
the recorded graph, and with it what gets compiled, does not depend on timing.
"""

from __future__ import annotations

import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from npujax.backend.private import hidden_from_dynamo
from npujax.distributed.staging import deliver
from npujax.tensor.storage import storage_of

Job = Callable[[], Tensor]


class Work(dist.Work):
    def __init__(self, lane: Lane, job: Job, outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        super().__init__()
        self.outputs, self._results, self._lane = outputs, list(results), lane
        self._job: Job | None = job
        self._arrived: Tensor | None = None
        self._outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.source: Callable[[], int] | None = None

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        try:
            self._arrived = job()
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def block(self, seconds: float | None = None) -> None:
        if not concurrent.futures.wait([self._outcome], seconds).done:
            raise dist.DistBackendError(f"hccl: the exchange did not finish within {seconds} s")

    def finish(self) -> None:
        self._outcome.result()
        arrived, self._arrived = self._arrived, None
        if arrived is not None:
            deliver(arrived, self.outputs)

    @hidden_from_dynamo
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self.block(timeout.total_seconds() if timeout > timedelta(0) else None)
        self._lane.finish(self)
        self._outcome.result()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._outcome.done() and self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    @hidden_from_dynamo
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Blocks, so that the future's callbacks run on this thread too."""
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def _source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("hccl: only a receive has a source rank")
        self.wait()
        return self.source()

    source_rank = _source_rank


class Lane:
    """Runs exchanges one after another. It has a thread only while it has some queued."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queued: deque[Work] = deque()
        self._unfinished: deque[Work] = deque()

    def run(self, work: Work) -> None:
        self.finish()
        work.run()
        work.finish()

    def start(self, work: Work) -> None:
        with self._lock:
            # A send that nobody waits for has nothing left to do once it has succeeded.
            while self._unfinished and self._is_spent(self._unfinished[0]):
                self._unfinished.popleft()
            self._unfinished.append(work)
            self._queued.append(work)
            if len(self._queued) == 1:
                threading.Thread(target=self._drain, name="hccl", daemon=True).start()

    @staticmethod
    def _is_spent(work: Work) -> bool:
        return not work.outputs and work._outcome.done() and work.is_success()

    def _drain(self) -> None:
        while True:
            self._queued[0].run()
            with self._lock:
                self._queued.popleft()
                if not self._queued:
                    return

    def finish(self, last: Work | None = None) -> None:
        """Deliver results in order, up to those of `last`. Raises the first error that nobody has seen."""
        while True:
            with self._lock:
                if not self._unfinished or not (last is None or last in self._unfinished):
                    return
                work = self._unfinished[0]
            work.block()
            with self._lock:
                if self._unfinished and self._unfinished[0] is work:
                    self._unfinished.popleft().finish()

    def finish_writing(self, tensors: Sequence[Tensor]) -> None:
        """Deliver what earlier exchanges owe to these tensors."""
        storages = set(map(storage_of, tensors))
        for work in list(self._unfinished):
            if not storages.isdisjoint(map(storage_of, work.outputs)):
                self.finish(work)
