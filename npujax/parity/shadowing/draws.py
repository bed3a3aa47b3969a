"""Giving every run of a program the same random numbers."""

from __future__ import annotations

import contextlib
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npujax.npu import random as npu_random
from npujax.parity.shadowing.calls import Call, Interceptor
from npujax.parity.shadowing.spool import Spool, Ticket


def _generator(call: Call) -> torch.Generator | None:
    return next((x for x in call.leaves if isinstance(x, torch.Generator)), None)


def random_state(call: Call, device: str) -> bytes:
    """It changes if the call draws. Tags cannot tell that: attention has one even without dropout."""
    generator = _generator(call)
    if generator is not None:
        return generator.get_state().numpy().tobytes()
    states = npu_random.get_rng_state_all() if device == "npu" else [torch.get_rng_state()]
    return b"".join(state.numpy().tobytes() for state in states)


@contextlib.contextmanager
def rewinding() -> Iterator[None]:
    """Put all sources of random numbers back as they were."""
    sources: list[tuple[Any, Any]] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (npu_random.get_rng_state_all, npu_random.set_rng_state_all),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    with contextlib.ExitStack() as stack:
        for get, put in sources:
            stack.callback(put, get())
        yield


def _run(call: Call) -> tuple[Any, list[Tensor]]:
    """What a call on the CPU returns, and the tensors that it drew."""
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return call(), []
    state = random_state(call, "cpu")
    returned = call()
    return returned, call.written(returned) if state != random_state(call, "cpu") else []


class Draws(Interceptor):
    """The npu's draws, in order. As a mode, it hands them to the CPU's run in place of its own."""

    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self._spool = spool
        self._queue: deque[list[Ticket]] = deque()
        self._lost = False

    @property
    def paired(self) -> bool:
        return not self._lost and not self._queue

    def record(self, drawn: list[Tensor]) -> None:
        self._queue.append([self._spool.put(x) for x in drawn])

    def record_host(self, call: Call) -> Any:
        returned, drawn = _run(call)
        if drawn:
            self.record(drawn)
        return returned

    def intercept(self, call: Call) -> Any:
        returned, drawn = _run(call)
        if drawn:
            tickets = self._queue.popleft() if self._queue else []
            self._lost |= [t.shape for t in tickets] != [x.shape for x in drawn]
            for x, ticket in zip(drawn, () if self._lost else tickets):
                x.copy_(self._spool.get(ticket))
        return returned
