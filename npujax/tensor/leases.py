"""Whether another process still has, or is about to get, a copy of some storage.

The process that first sends a storage gives it a record in a file. Each holder keeps a shared lock on the record, which
the system lifts even if the holder is killed. The record itself counts the copies that are on their way.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing.util import get_temp_dir

Key = tuple[str, int]
"""A file, and the position of a record in it."""

_RECORD = 8
_positions = itertools.count(_RECORD, _RECORD)  # The first record serves as a mutex for the others.


class _Ledger:
    """A process opens each file once, because closing any descriptor would lift all its locks on it."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self.fd).atexit = False


_ledgers: weakref.WeakValueDictionary[str, _Ledger] = weakref.WeakValueDictionary()


@functools.cache
def _own_file() -> str:
    fd, path = tempfile.mkstemp(prefix="npujax-", dir=get_temp_dir())  # multiprocessing removes it at exit.
    os.close(fd)
    return path


def new_key() -> Key:
    return _own_file(), next(_positions)


class Lease:
    """This process counts as a holder for as long as the object lives. Only one thread may use leases at a time."""

    def __init__(self, key: Key) -> None:
        path, self._position = self.key = key
        self._ledger = _ledgers.get(path) or _ledgers.setdefault(path, _Ledger(path))
        with self._alone():
            self._lock(fcntl.LOCK_SH)
        weakref.finalize(self, _release, self._ledger, self._position).atexit = False

    def _lock(self, how: int) -> None:
        fcntl.lockf(self._ledger.fd, how, _RECORD, self._position)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        fcntl.lockf(self._ledger.fd, fcntl.LOCK_EX, _RECORD)
        try:
            yield
        finally:
            _release(self._ledger, 0)

    def _under_way(self) -> int:
        return int.from_bytes(os.pread(self._ledger.fd, _RECORD, self._position))

    def count(self, change: int) -> None:
        """Note that a copy has been sent (1) or has arrived (-1). One message may be read several times."""
        with self._alone():
            os.pwrite(self._ledger.fd, max(self._under_way() + change, 0).to_bytes(_RECORD), self._position)

    def has_peers(self) -> bool:
        with self._alone():
            try:
                self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):  # POSIX allows either.
                return True
            self._lock(fcntl.LOCK_SH)
            return self._under_way() > 0


def _release(ledger: _Ledger, position: int) -> None:
    fcntl.lockf(ledger.fd, fcntl.LOCK_UN, _RECORD, position)
