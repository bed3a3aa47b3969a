"""Matrix products."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from npujax.lowering.aten.arithmetic import Number, scaled
from npujax.lowering.registry import lowering
from npujax.precision import Precision

MAX_CHUNK = 1 << 22
MAX_CHUNKS = 32
"""A batch is multiplied about `MAX_CHUNK` elements at a time, so widened or rounded factors stay in cache."""


@lowering("mm.default", "bmm.default", precision=Precision.MATMUL)
def mm(a: Array, b: Array) -> Array:
    chunks = min((a.size + b.size) // MAX_CHUNK, MAX_CHUNKS, len(a)) if a.ndim == b.ndim == 3 else 1
    if chunks < 4:
        return a @ b
    return jnp.concatenate(list(map(jnp.matmul, jnp.array_split(a, chunks), jnp.array_split(b, chunks))))


@lowering("addmm.default", "baddbmm.default", precision=Precision.MATMUL)
def addmm(x: Array, a: Array, b: Array, *, beta: Number, alpha: Number) -> Array:
    # With beta = 0, torch does not read the addend, so a NaN in it stays out.
    return scaled(mm(a, b), alpha) + jnp.where(beta == 0, 0, scaled(x, beta))
