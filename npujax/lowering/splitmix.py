"""Random bits from SplitMix64, used as a counter-based generator.

Element i of a draw is a hash of the key and i: a dozen integer ops that fuse into whatever uses them and
give the same bits on every back end. JAX's Threefry is a loop on the CPU, slower to compile and to run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _output(state: Array, index: Any) -> Array:
    """What the sequential generator would give at this index."""
    z = state + (jnp.asarray(index).astype(jnp.uint64) + 1) * _GOLDEN
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _state(key: Array) -> Array:
    high, low = jax.random.key_data(key).astype(jnp.uint64)
    return high << 32 | low


def _key(state: Array) -> Array:
    return jax.random.wrap_key_data(jnp.stack([state >> 32, state]).astype(jnp.uint32), impl="threefry2x32")


def key_at(seed: Array, offset: Array) -> Array:
    """The key of the random op at this offset. `jax.random` accepts it too."""
    return _key(_output(_output(seed.astype(jnp.uint64), 0), offset))


def fork(key: Array, index: Array | int) -> Array:
    """One of many independent keys. A key is either forked or drawn from, not both."""
    return _key(_output(_state(key), index))


def bits_at(key: Array, index: Array) -> Array:
    return _output(_state(key), index)


def bits(key: Array, shape: Sequence[int]) -> Array:
    return bits_at(key, lax.iota(jnp.uint64, math.prod(shape))).reshape(shape)


def _leading(key: Array, shape: Sequence[int], dtype: Any, count: int) -> Array:
    return (bits(key, shape) >> (64 - count)).astype(jnp.int32 if count < 32 else jnp.int64).astype(dtype)


def unit(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Uniform on [0, 1)."""
    count = jnp.finfo(dtype).nmant + 1
    return _leading(key, shape, dtype, count) * 2.0**-count


def open_unit(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Uniform on (0, 1), and symmetric, for quantile functions that are infinite at the ends."""
    count = jnp.finfo(dtype).nmant
    return (_leading(key, shape, dtype, count) + 0.5) * 2.0**-count


def normal(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * open_unit(key, shape, dtype) - 1)


def exponential(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    return -jnp.log(open_unit(key, shape, dtype))
