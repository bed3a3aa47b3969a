"""Errors that depend on data. A compiled program cannot raise, so each check becomes one of its outputs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


class Check(NamedTuple):
    error: type[Exception]
    message: str


OVERFLOW = Check(FloatingPointError, "")
"""Not an error: it sets the chip's overflow flag."""


Flag = Array
"""`PASSED`, or else the number that the check's message quotes."""
PASSED = np.int64(-(2**63))

_collected: contextvars.ContextVar[list[tuple[Check, Flag]]] = contextvars.ContextVar("checks")


@contextlib.contextmanager
def collecting() -> Iterator[list[tuple[Check, Flag]]]:
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


def require(ok: ArrayLike, error: type[Exception], message: str, quoting: Array | None = None) -> None:
    """Raise `error` by the next read unless all of `ok` is true.

    `{}` in the message stands for an element of the integer array `quoting` at which it is not.
    """
    bad = ~jnp.asarray(ok)
    if not bad.size:
        return
    if quoting is None:
        flag = lax.select(bad.any(), np.int64(0), PASSED)
    else:
        bad, quoted = jnp.broadcast_arrays(bad, lax.max(quoting.astype(jnp.int64), PASSED + 1))
        flag = lax.reduce_max(lax.select(bad, quoted, lax.full_like(quoted, PASSED)), tuple(range(bad.ndim)))
    _collected.get().append((Check(error, message), flag))


def flag_overflow(overflowed: Array) -> None:
    require(~overflowed, *OVERFLOW)


def in_bounds(
    index: Array, size: int, dim: int, *, wrap: bool = False, error: type[Exception] = IndexError
) -> Array:
    """Check indices into an axis. With `wrap`, negative ones count from the end and come back positive."""
    index = index.astype(jnp.int64)
    message = f"index {{}} is out of bounds for dimension {dim} with size {size}"
    require((index >= (-size if wrap else 0)) & (index < size), error, message, index)
    return jnp.where(index < 0, index + size, index) if wrap else index
