"""What is kept between processes, and under which keys.

A key is a digest of ops and of all else that decides what becomes of them. No tracing is needed to make one, so a
hit skips that too. Settings need no place in it, because an op spells out those under which it was called.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jaxlib
import ml_dtypes
import numpy as np
import torch

from npujax.graph import Op
from npujax.lowering import registry
from npujax.runtime import store

T = TypeVar("T")

_LOGGING = ("cache", "log", "dump", "traceback")
"""JAX's options with one of these in their names change no program."""

_shipped: dict[str, registry.Lowering] = {}
_code = ""


def seal() -> None:
    """Note the code that has just been loaded. No digest covers a later lowering, so its work is never kept."""
    global _code
    package = Path(__file__).parents[1]
    sources = [(str(path.relative_to(package)), path.read_bytes()) for path in sorted(package.rglob("*.py"))]
    versions = [module.__version__ for module in (jax, jaxlib, ml_dtypes, np, torch)]
    _code = _digest(sys.version, versions, [(name, hashlib.sha256(text).digest()) for name, text in sources])
    _shipped.update((name, entry) for name, entry in registry.LOWERINGS.items() if not _is_foreign(entry.fn))


def _is_foreign(fn: Any) -> bool:
    """Whether a function comes from neither npujax nor a package whose version is in the key."""
    module = getattr(getattr(fn, "func", fn), "__module__", "")
    return module.partition(".")[0] not in ("npujax", "jax", "_operator")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _processor() -> str:
    """XLA compiles for the instructions and the cores that it finds, and a home folder may serve many hosts."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().partition("\n\n")[0].splitlines() if listing.exists() else [platform.node()]
    steady = [line for line in first if not line.lower().startswith(("cpu mhz", "bogomips"))]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return _digest(platform.machine(), steady, cores)


def target(device: Any) -> tuple[Any, ...]:
    """What a program's machine code depends on, besides its graph."""
    options = {name: x for name, x in jax.config.values.items() if not any(word in name for word in _LOGGING)}
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return (
        device.id,
        device.device_kind,
        device.client.platform_version,
        _processor(),
        flags,
        sorted(options.items()),
    )


def _is_shipped(op: Op) -> bool:
    if op.body is not None:
        return all(_is_shipped(inner) for inner, _ in op.body.nodes)
    entry = registry.find(op.name)
    return entry is None or entry is (_shipped.get(op.name) or _shipped.get(op.name.partition(".")[0]))


class Entry:
    """The place of something that follows from `ops` and `facts` alone."""

    def __init__(self, ops: Iterable[Op], *facts: Any) -> None:
        ops = list(ops)
        self._store = store.current() if _code and all(map(_is_shipped, set(ops))) else None
        self._key = _digest(_code, [op.digest for op in ops], facts) if self._store else ""

    def load(self, restore: Callable[[Any], T]) -> T | None:
        if self._store is None or (content := self._store.read(self._key)) is None:
            return None
        try:
            return restore(pickle.loads(content))
        except Exception as error:  # Whatever the reason, the work can be done again.
            store.complain(f"an entry of the cache did not load ({type(error).__name__})")
            return None

    def save(self, contents: Callable[[], Any]) -> None:
        if self._store is not None:
            try:
                self._store.write(self._key, pickle.dumps(contents()))
            except (
                pickle.PicklingError,
                NotImplementedError,
                ValueError,
                jax.errors.JaxRuntimeError,
            ) as error:
                store.complain(f"something could not be put in the cache ({error})")


def remembered(question: str, answer: Callable[[Op], T], op: Op) -> T:
    """`answer(op)`, which may not be None. If it raises, nothing is kept, and so it raises the next time too."""
    entry = Entry([op], question)
    if (known := entry.load(lambda x: x)) is None:
        known = answer(op)
        entry.save(lambda: known)
    return known
