"""Reading and writing a storage through sizes, strides and an offset.

The storage's array has the shape of the tensor that last filled it, and `order` lists its axes from the
outermost in memory to the innermost. The offset is a run-time argument.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.graph import Type
from npujax.graph.window import Shape, Window
from npujax.lowering.registry import primitive


def _corner(view: Window, offset: Array) -> list[Array]:
    """Where the box starts. Along an axis that it fills, that is known to be zero."""
    assert view.frame is not None
    moves = [axis for axis, (n, limit) in enumerate(zip(view.box, view.frame)) if n < limit]
    corner: list[Any] = [np.int64(0)] * len(view.frame)
    for axis in moves:
        pitch = np.int64(math.prod(view.frame[axis + 1 :]))
        corner[axis] = lax.div(offset, pitch) if pitch > 1 else offset
        if axis != moves[0]:
            corner[axis] = lax.rem(corner[axis], np.int64(view.frame[axis]))
    return corner


def _squeezed(view: Window, offset: Array) -> tuple[Shape, Shape, list[Array]]:
    """The frame, box and corner without axes of length 1, so that the frame is usually the storage's shape."""
    assert view.frame is not None
    kept = [axis for axis, limit in enumerate(view.frame) if limit > 1]
    corner = _corner(view, offset)
    return tuple(view.frame[i] for i in kept), tuple(view.box[i] for i in kept), [corner[i] for i in kept]


def _addresses(view: Window, offset: Array) -> Array:
    sizes = view.box[:-1]
    steps = (
        lax.broadcasted_iota(jnp.int64, sizes, i) * view.stride[axis] for i, axis in enumerate(view.axes)
    )
    return sum(steps, offset)


def _stored(base: Array, order: Shape, dtype: np.dtype) -> Array:
    """The storage's elements in memory order. The shape is left open, since each reshape is work to compile."""
    if base.dtype == dtype:
        return lax.transpose(base, order)
    return _reinterpret(lax.transpose(_bits(base), order).ravel(), dtype)


def _reinterpret(flat: Array, dtype: np.dtype) -> Array:
    """The same bytes as another dtype, without those at the end that do not fill an element."""
    if flat.dtype == dtype:
        return flat
    ratio = max(dtype.itemsize // flat.dtype.itemsize, 1)
    flat = flat[: len(flat) - len(flat) % ratio]
    if flat.dtype.kind == "c":
        return _reinterpret(jnp.stack([flat.real, flat.imag], -1).ravel(), dtype)
    if dtype.kind == "c":
        parts = _reinterpret(flat, jnp.finfo(dtype).dtype).reshape(-1, 2)
        return lax.complex(parts[:, 0], parts[:, 1])
    return flat.view(jnp.uint8) != 0 if dtype.kind == "b" else flat.view(dtype)


def _bits(x: Array) -> Array:
    """XLA moves these floats by way of a wider one, which changes any bytes that look like a NaN."""
    return x.view(f"uint{8 * x.dtype.itemsize}") if x.dtype.name.startswith(("bfloat", "float8")) else x


def _take(stored: Array, view: Window, offset: Array) -> Array:
    """The view's elements, with its moving axes in memory order."""
    if view.frame == view.box:
        return stored
    if view.frame is not None:
        frame, box, corner = _squeezed(view, offset)
        return lax.dynamic_slice(lax.reshape(stored, frame), corner, box, allow_negative_indices=False)
    flat = stored.ravel()
    steps = [(view.shape[axis], view.stride[axis]) for axis in view.axes]
    spans = [1 + sum((n - 1) * step for n, step in steps[i:]) for i in range(len(steps) + 1)]
    if any(step < span for (_, step), span in zip(steps, spans[1:])):  # Rows overlap, as after `unfold`.
        return flat.at[_addresses(view, offset)].get(mode="promise_in_bounds")
    x = lax.dynamic_slice(flat, [offset], spans[:1])
    for (n, step), span in zip(steps, spans[1:]):
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n * step - x.shape[-1])])
        x = x.reshape(*x.shape[:-1], n, step)[..., :span]
    return x


def _arranged(x: Array, view: Window) -> Array:
    """From the view's elements in memory order to the view."""
    moving = sorted(view.axes)
    if moving != view.axes:
        x = lax.transpose(lax.reshape(x, view.box[:-1]), np.argsort(view.axes).tolist())
    if x.size == math.prod(view.shape):
        return lax.reshape(x, view.shape)
    return lax.broadcast_in_dim(lax.reshape(x, [view.shape[axis] for axis in moving]), view.shape, moving)


@primitive
def view(base: Array, offset: Array, order: Shape, view: Window, *, out: Type) -> Array:
    return _arranged(_take(_stored(base, order, out.dtype), view, offset), view)


@primitive
def view_all(base: Array, order: Shape, view: Window, *, out: Type) -> Array:
    """A view that sees every element has no offset to pass."""
    return _arranged(_stored(base, order, out.dtype), view)


@primitive
def update(base: Array, new: Array, offset: Array, order: Shape, view: Window) -> Array:
    dtype, base, new = base.dtype, _bits(base), _bits(new)
    x = _stored(base, order, new.dtype)
    new = new[tuple(slice(None) if axis in view.axes else 0 for axis in range(new.ndim))]
    new = lax.transpose(new, np.argsort(np.argsort(view.axes)).tolist())
    if view.frame is not None:
        frame, box, corner = _squeezed(view, offset)
        x = lax.dynamic_update_slice(x.reshape(frame), new.reshape(box), corner, allow_negative_indices=False)
    else:
        x = x.ravel().at[_addresses(view, offset)].set(new, mode="promise_in_bounds")
    if new.dtype != base.dtype:
        x = _reinterpret(x.ravel(), base.dtype)
        x = jnp.concatenate([x, _stored(base, order, base.dtype).ravel()[len(x) :]])
    x = lax.transpose(x.reshape([base.shape[axis] for axis in order]), np.argsort(order).tolist())
    return x.view(dtype)


@primitive
def resize(base: Array, order: Shape, *, out: Type) -> Array:
    """The storage's bytes as a flat array of another length or dtype, cut or filled up with zeros."""
    flat = _bits(base).transpose(order).ravel()
    length = -(-out.nbytes // base.dtype.itemsize)
    flat = jnp.pad(flat[:length], (0, max(length - len(flat), 0)))
    return _reinterpret(flat, out.dtype)[: out.size]
