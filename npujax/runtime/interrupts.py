"""Keeping a Ctrl-C from landing between a program's start and the storing of its results."""

from __future__ import annotations

import _signal  # The `signal` module's conversions to enums would cost more than a small program does.
from types import FrameType


class Deferred:
    """A Ctrl-C in the `with` block takes effect at its end. A second one takes effect at once."""

    __slots__ = ("_handler", "_waiting")

    def __enter__(self) -> None:
        self._handler, self._waiting = _signal.getsignal(_signal.SIGINT), False
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._note)
            except ValueError:  # Only the main thread handles signals.
                self._handler = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._waiting = not self._waiting
        if not self._waiting:
            self._handler(number, frame)  # type: ignore[operator, misc]

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._waiting:
                _signal.raise_signal(_signal.SIGINT)
