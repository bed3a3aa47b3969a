"""Padding. A negative width crops."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.aten.patches import transposed
from npujax.lowering.registry import lowering
from npujax.precision import Precision

Widths = tuple[int, ...]


def _by_axis(widths: Widths, ndim: int) -> list[tuple[int, int]]:
    """torch lists the last axis first, and leaves out the leading ones."""
    pairs = list(zip(widths[::2], widths[1::2]))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@lowering("constant_pad_nd", precision=Precision.EXACT)
def constant_pad(x: Array, widths: Widths, value: Array | float) -> Array:
    return lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in _by_axis(widths, x.ndim)])


def _pad(mode: str, x: Array, widths: Widths) -> Array:
    """Cropping comes last, because a border may mirror elements that the other end loses."""
    pairs = _by_axis(widths, x.ndim)
    x = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in pairs], mode)
    return x[tuple(slice(max(-low, 0), n + min(high, 0)) for n, (low, high) in zip(x.shape, pairs))]


def _pad_backward(mode: str, grad: Array, x: Type, widths: Widths) -> Array:
    return transposed(lambda x: _pad(mode, x, widths), x.shape, grad)


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    _ops = [f"{_name}_pad{rank}d" for rank in (1, 2, 3)]
    lowering(*_ops, precision=Precision.EXACT)(functools.partial(_pad, _mode))
    lowering(*(f"{op}_backward" for op in _ops), shape_only=("self",))(
        functools.partial(_pad_backward, _mode)
    )
