"""Matrix products."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from npujax.lowering.arithmetic import Number, scaled
from npujax.lowering.registry import lowering
from npujax.precision import Precision


@lowering("mm.default", "bmm.default", precision=Precision.MATMUL)
def mm(a: Array, b: Array) -> Array:
    return a @ b


@lowering("addmm.default", "baddbmm.default", precision=Precision.MATMUL)
def addmm(x: Array, a: Array, b: Array, *, beta: Number, alpha: Number) -> Array:
    # With beta = 0, torch does not read the addend, so a NaN in it stays out.
    return scaled(a @ b, alpha) + jnp.where(beta == 0, 0, scaled(x, beta))
