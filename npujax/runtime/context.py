"""What the ops that are being called are recorded for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npujax.graph import Trace, Value


class ValueNeeded(BaseException):
    """Code under capture tried to read a value. Not an Exception, so that the code does not swallow it."""


class Capture(Trace):
    """A trace of tensors that have no values. It becomes the body of an op, and is never run itself."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds: list[Value] = []  # A seed and an offset for each random op, for every replay to fill.

    def touch(self, storage: Any, *, reading: bool) -> None:
        """Called before each access to a storage."""

    def refuse_read(self) -> BaseException:
        return ValueNeeded()


@dataclass(slots=True)
class Context:
    """By default, ops are recorded in order to be run. `Recorder.within` changes that for a block."""

    capture: Capture | None = None
    """Ops go here instead, and nothing runs."""
    muted: frozenset[Any] = frozenset()
    """The `out=` ops that do nothing, because torch is only being asked for the types of their results."""
    scratch: Any = None
    """The account that pays for new storages in place of the device's, if no program will ever see them."""
    depth: int = 0
    """How many kernels are under way, one inside the other."""
