"""Errors that depend on data, on their way to the thread that called the op."""

from __future__ import annotations

import warnings
from threading import Thread, current_thread


class Failures(dict[Thread, Exception]):
    """For each thread, the first error that it has yet to be told of."""

    def deliver(self, *, waiting: bool) -> None:
        """Raise this thread's error. That of an ended thread is a warning, unless this one is `waiting` for all."""
        if (thread := current_thread()) in self:
            raise self.pop(thread)
        for ended in [thread for thread in self if not thread.is_alive()]:
            if waiting:
                self[ended].add_note(f"The op was called in the thread {ended.name}, which has ended.")
                raise self.pop(ended)
            self.warn(ended)

    def warn(self, thread: Thread) -> None:
        error = self.pop(thread)
        message = f"An op failed, and the thread that called it, {thread.name}, read nothing more: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def stale(error: Exception) -> Exception:
    return type(error)(f"this tensor has no value, because an op that it depends on failed: {error}")
