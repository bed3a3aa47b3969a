"""Cutting sliding windows out of a tensor, and adding them back."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.graph import Type
from npujax.lowering.aten.indexing import EVERYTHING, fetch
from npujax.lowering.registry import lowering
from npujax.precision import Precision

Ints = tuple[int, ...]


def transposed(forward: Callable[[Array], Array], shape: Ints, grad: Array) -> Array:
    """Add each element of `grad` to the one that `forward` would have copied there."""
    if grad.dtype == bool:
        return transposed(forward, shape, grad.astype(jnp.int32))
    source = jax.ShapeDtypeStruct(shape, grad.dtype)
    return jax.linear_transpose(forward, source)(grad.reshape(jax.eval_shape(forward, source).shape))[0]


def _windows(x: Array, axis: int, size: int, step: int, dilation: int = 1) -> Array:
    """Replace an axis by two: the place in the window, then the window."""
    starts = np.arange(0, x.shape[axis] - (size - 1) * dilation, step)
    return fetch(x, (*[EVERYTHING] * axis, jnp.add(np.arange(size)[:, None] * dilation, starts)))


@lowering("im2col", precision=Precision.EXACT)
def im2col(x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    x = jnp.pad(x.reshape(-1, *x.shape[-2:]), [(0, 0), *((n, n) for n in padding)])
    for i in (1, 0):
        x = _windows(x, i + 1, kernel[i], stride[i], dilation[i])
    return x.swapaxes(2, 3)


@lowering("col2im")
def col2im(
    columns: Array, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, *, out: Type
) -> Array:
    return transposed(lambda x: im2col(x, kernel, dilation, padding, stride), out.shape, columns)


@lowering("unfold_backward", meta=False)
def unfold_backward(grad: Array, shape: Ints, dim: int, size: int, step: int) -> Array:
    if step <= 0:
        raise ValueError(f"unfold_backward: step is {step} but must be > 0")
    if not grad.size:
        return jnp.zeros(shape, grad.dtype)
    if not shape:
        return grad.reshape(())
    axis = dim % len(shape)
    return transposed(lambda x: jnp.moveaxis(_windows(x, axis, size, step), axis, -1), shape, grad)
