"""Errors that depend on data. A compiled program cannot raise, so each check becomes one of its outputs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Check(NamedTuple):
    error: type[Exception]
    message: str


OVERFLOW = Check(FloatingPointError, "")
"""Not an error: it sets the chip's overflow flag."""


Flag = tuple[Array, Array]
"""Whether a check failed, and the number that its message quotes."""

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
    lowest = jnp.iinfo(jnp.int64).min
    culprit = jnp.int64(0) if quoting is None else jnp.where(bad, quoting.astype(jnp.int64), lowest).max()
    _collected.get().append((Check(error, message), (bad.any(), culprit)))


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
