"""Random ops. The key comes from the device's seed and offset, which are run-time arguments."""

from __future__ import annotations

import jax
from jax import Array

from npujax.graph import Type
from npujax.lowering.registry import lowering


@lowering("normal_functional", shape_only=("self",), runtime=("mean", "std"))
def normal(x: Type, mean: Array, std: Array, *, out: Type, key: Array) -> Array:
    return mean + std * jax.random.normal(key, out.shape, out.dtype)


@lowering("uniform", shape_only=("self",), runtime=("from", "to"))
def uniform(x: Type, low: Array, high: Array, *, out: Type, key: Array) -> Array:
    return jax.random.uniform(key, out.shape, out.dtype, low, high)
