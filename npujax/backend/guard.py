"""The device guard, which torch's C++ asks for the device type several times in each op.

It also asks from destructors, where any exception aborts the process, and two could arise there. Calling
Python while a backward hook's exception is pending raises a SystemError. And pybind11 runs signal handlers
between looking a method up and calling it, so a Ctrl-C raises. So the look-up takes both out of the way.
"""

from __future__ import annotations

import _thread
import itertools
import operator
import signal
import threading
from collections.abc import Callable
from typing import Any

from npujax.backend import private, tricks

parked = threading.local()
"""Its `error` is the exception that was pending, for `backward` to raise."""

# The answers are builtins, because a Python function would look for signals again.
_types = itertools.repeat(private.DEVICE_TYPE)
_interrupts = map(_thread.interrupt_main, itertools.repeat(signal.SIGINT))
_answer = _types.__next__
_interrupt_and_answer = map(operator.itemgetter(1), zip(_interrupts, _types)).__next__


class Guard(private.DeviceGuard):
    _probe = property(callable)  # Not `id`, which runs audit hooks, and so Python code.

    @property
    @private.hidden_from_dynamo
    @tricks.without_first_check
    def type_(self) -> Callable[[], Any]:  # type: ignore[override]
        try:
            _ = self._probe  # Any builtin finds a pending exception,
        except SystemError as symptom:
            parked.error = symptom.__cause__
        try:
            callable(self)  # and a plain call of one finds signals too.
        except KeyboardInterrupt:
            return _interrupt_and_answer
        return _answer
