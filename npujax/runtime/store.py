"""The folder in which work is kept from one process to the next.

Each entry is a file that is named after its key, starts with a checksum, and appears whole or not at all. So
processes share the folder without locks. Whatever goes wrong with it is logged once, and costs only the entry.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
import uuid
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 30
"""The entries that have gone unused for the longest are deleted to keep the folder under this size."""
_BLOCK = 4096
"""What a file takes on a disk, at the least."""
_OURS = "[0-9a-f]" * 64 + ".npujax*"
"""The folder may be one that holds other files too. Those are never counted or deleted."""


@functools.cache
def complain(problem: str) -> None:
    """Not a warning, which a test suite's filters would turn into a failure."""
    logging.getLogger("npujax").warning("npujax: %s. That costs compile time and changes no result.", problem)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


class Store:
    def __init__(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be made, or if loading code from it would not be safe."""
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("another user can write to it")
        self.folder = folder

    def read(self, key: str) -> bytes | None:
        path = self.folder / f"{key}.npujax"
        try:
            stored = path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            complain(f"the cache in {self.folder} cannot be read ({error.strerror})")
            return None
        if stored[:32] != _checksum(key, stored[32:]):
            complain(f"the cache in {self.folder} had a damaged entry")
            return None
        with contextlib.suppress(OSError):  # A folder that is read-only evicts nothing, so it needs no times.
            os.utime(path)
        return stored[32:]

    def write(self, key: str, content: bytes) -> None:
        path = self.folder / f"{key}.npujax"
        draft = path.with_suffix(f".npujax-{uuid.uuid4().hex}")
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(key, content) + content)
            draft.replace(path)
            # Listing the folder is slow. The key serves as a die, so that on average it is done 64 times while
            # the folder fills, however many short processes fill it.
            if int(key[:8], 16) / 16**8 < 64 * (len(content) + _BLOCK) / MAX_BYTES:
                self.trim(MAX_BYTES * 3 // 4)
        except OSError as error:
            with contextlib.suppress(OSError):  # A draft that stays behind is evicted like an entry.
                draft.unlink()
            complain(f"the cache in {self.folder} cannot be written ({error.strerror})")

    def sizes(self) -> dict[Path, int]:
        """The bytes of each entry, the most recently used first."""
        found = {}
        for path in self.folder.glob(_OURS):
            with contextlib.suppress(FileNotFoundError):  # Another process has just evicted it.
                found[path] = path.stat()
        latest = sorted(found, key=lambda path: -found[path].st_mtime_ns)
        return {path: max(found[path].st_size, _BLOCK) for path in latest}

    def trim(self, room: int) -> None:
        for path, size in self.sizes().items():
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def location() -> Path | None:
    """The folder that the user asks for, or None if the cache is turned off."""
    text = os.environ.get("NPUJAX_CACHE")
    if not text:
        return platformdirs.user_cache_path("npujax")
    return None if text.lower() == "off" else Path(os.path.expanduser(text)).absolute()


@functools.cache
def _opened(variable: str | None) -> Store | None:
    """Once for each value of the variable, so that a relative path does not follow the working directory."""
    folder = location()
    try:
        return None if folder is None else Store(folder)
    except OSError as error:
        complain(f"{folder} is not used as a cache, because {error.strerror or error}")
        return None


def current() -> Store | None:
    return _opened(os.environ.get("NPUJAX_CACHE"))
