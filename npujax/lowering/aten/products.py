"""Products of matrices, of vectors, of three factors and of ragged groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from npujax.lowering.aten.arithmetic import Number, scaled
from npujax.lowering.axes import labelled
from npujax.lowering.checks import require
from npujax.lowering.registry import Dtypes, Typed, lowering
from npujax.precision import Precision
from npujax.precision.policy import is_float

MAX_CHUNK = 1 << 22
MAX_CHUNKS = 32
"""A batch is multiplied about `MAX_CHUNK` elements at a time, so widened or rounded factors stay in cache."""


_FACTORS = labelled(a="bij", b="bjk", out="bik")


@lowering("mm.default", precision=Precision.MATMUL, axes=_FACTORS)
def mm(a: Array, b: Array) -> Array:
    if a.dtype == bool and a.size and b.size:
        raise NotImplementedError("a product of matrices is not implemented for torch.bool")
    chunks = min((a.size + b.size) // MAX_CHUNK, MAX_CHUNKS, len(a), len(b)) if a.ndim == b.ndim == 3 else 1
    if chunks < 4:
        return a @ b
    return jnp.concatenate(list(map(jnp.matmul, jnp.array_split(a, chunks), jnp.array_split(b, chunks))))


@lowering("bmm.default", precision=Precision.MATMUL, axes=_FACTORS, meta=False)
def bmm(a: Array, b: Array, *, dtypes: Dtypes, ideal: bool) -> Typed:
    """A card broadcasts a batch of one, and gives the result the first factor's dtype."""
    for name, x in (("batch1", a), ("batch2", b)):
        if x.ndim != 3:
            raise RuntimeError(f"{name} must be a 3D tensor")
    broadcasts = not ideal and min(len(a), len(b)) == 1
    if a.shape[2] != b.shape[1] or not (len(a) == len(b) or broadcasts):
        raise RuntimeError(
            f"Expected size for first two dimensions of batch2 tensor to be: {[len(a), a.shape[2]]} but got: "
            f"{list(b.shape[:2])}."
        )
    return Typed(mm(a, b), dtypes["mat2" if ideal else "self"])


@lowering(
    "addmm.default",
    "baddbmm.default",
    precision=Precision.MATMUL,
    axes=labelled(x="bik", a="bij", b="bjk", out="bik"),
)
def addmm(x: Array, a: Array, b: Array, *, beta: Number, alpha: Number) -> Array:
    product = mm(a, b)
    if x.ndim > product.ndim or any(n not in (1, m) for n, m in zip(x.shape[::-1], product.shape[::-1])):
        raise RuntimeError(f"an addend of size {list(x.shape)} cannot be expanded to {list(product.shape)}")
    # With beta = 0, torch does not read the addend, so a NaN in it stays out.
    return scaled(product, alpha) + jnp.where(beta == 0, 0, scaled(x, beta))


@lowering("dot", precision=Precision.MATMUL)
def dot(a: Array, b: Array) -> Array:
    return mm(a, b)


@lowering("vdot", precision=Precision.MATMUL)
def vdot(a: Array, b: Array) -> Array:
    return a.conj() @ b


@lowering("linalg_cross")
def cross(a: Array, b: Array, *, dim: int) -> Array:
    if a.dtype != b.dtype:
        raise RuntimeError(f"linalg.cross: expected inputs of one dtype, but got {a.dtype} and {b.dtype}")
    return jnp.cross(a, b, axis=dim)


@lowering("addr", static=("beta", "alpha"), precision=Precision.PROMOTE)
def addr(x: Array, a: Array, b: Array, *, beta: float, alpha: float) -> Array:
    """With beta = 0, torch does not read the addend."""
    product = jnp.asarray(alpha, x.dtype) * jnp.outer(a, b)
    return product + jnp.asarray(beta, x.dtype) * x if beta else product


@lowering("addmv", precision=Precision.MATMUL, meta=False)
def addmv(x: Array, a: Array, v: Array, *, beta: Number, alpha: Number, dtypes: Dtypes, ideal: bool) -> Typed:
    """A card promotes floating-point operands, where torch wants one dtype."""
    if x.ndim > 1 or a.ndim != 2 or v.ndim != 1:
        raise RuntimeError(f"vector + matrix @ vector expected, got {x.ndim}, {a.ndim}, {v.ndim}")
    if a.shape[1] != len(v) or x.size not in (1, len(a)):
        raise RuntimeError(
            f"size mismatch, got input ({x.size}), mat ({len(a)}x{a.shape[1]}), vec ({len(v)})"
        )
    given = list(dtypes.values())
    if len(set(given)) > 1 and (ideal or not all(map(is_float, given))):
        raise RuntimeError(
            f"addmv input tensors must have the same dtype, but got {', '.join(map(str, given))}"
        )
    dtype = functools.reduce(jnp.promote_types, given[not x.ndim :])  # A 0-d addend counts as a number.
    return Typed(addmm(x[..., None], a, v[:, None], beta=beta, alpha=alpha)[:, 0], dtype)


@lowering("addbmm", precision=Precision.MATMUL)
def addbmm(x: Array, a: Array, b: Array, *, beta: Number, alpha: Number) -> Array:
    """Summing over the batch is one product with a longer inner axis."""
    if not x.dtype == a.dtype == b.dtype:
        raise RuntimeError(f"addbmm: expected inputs of one dtype, but got {x.dtype}, {a.dtype}, {b.dtype}")
    return addmm(x, lax.collapse(a.swapaxes(0, 1), 1, 3), lax.collapse(b, 0, 2), beta=beta, alpha=alpha)


@lowering("_addmm_activation", precision=Precision.MATMUL)
def addmm_activation(x: Array, a: Array, b: Array, *, beta: Number, alpha: Number, use_gelu: bool) -> Array:
    y = addmm(x, a, b, beta=beta, alpha=alpha)
    return jax.nn.gelu(y, approximate=False) if use_gelu else jnp.maximum(y, 0)


@lowering("_int_mm", precision=Precision.EXACT)
def int_mm(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


@lowering("_weight_int8pack_mm")
def int8_weight_mm(x: Array, weight: Array, scales: Array) -> Array:
    return x @ weight.T.astype(x.dtype) * scales


@lowering("_trilinear", precision=Precision.MATMUL, meta=False)
def trilinear(
    i1: Array,
    i2: Array,
    i3: Array,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int,
) -> Array:
    """An einsum in which each factor lists the axes that it lacks. `bilinear` and its gradients use it."""
    if not i1.dtype == i2.dtype == i3.dtype:
        raise RuntimeError(
            f"bilinear: expected inputs of one dtype, but got {i1.dtype}, {i2.dtype}, {i3.dtype}"
        )
    rank = i1.ndim + len(expand1)

    def without(dims: Sequence[int]) -> list[int]:
        return sorted(set(range(rank)) - {dim % rank for dim in dims})

    try:
        return jnp.einsum(i1, without(expand1), i2, without(expand2), i3, without(expand3), without(sumdim))
    except ValueError as error:
        raise RuntimeError(f"bilinear: sizes {i1.shape}, {i2.shape} and {i3.shape} do not match") from error


class _Tile(NamedTuple):
    """A run of rows, of static height, of which `own` marks those that `group` has not had yet."""

    group: Array
    first: Array
    own: Array

    def of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.first, len(self.own))


def _fold_tiles(ends: Array, rows: int, visit: Callable[[Array, _Tile], Array], initial: Array) -> Array:
    """Cover each group of rows with tiles, so that new group sizes compile nothing.

    Tiles as high as the average group at most double the work, where masking all rows repeats it per group.
    """
    starts = jnp.pad(ends, (1, 0))[:-1]
    message = f"offsets must not fall or exceed {rows}, but got {{}}"
    require((starts <= ends) & (ends <= rows), RuntimeError, message, ends)
    if not (rows and ends.size and initial.size):
        return initial
    height = -(-rows // ends.size)

    def visit_group(group: Array, carry: Array) -> Array:
        start, end = starts[group].clip(0, rows), ends[group].clip(0, rows)

        def visit_tile(i: Array, carry: Array) -> Array:
            wanted = start + i * height
            first = jnp.minimum(wanted, rows - height)
            row = first + jnp.arange(height, dtype=first.dtype)[:, None]
            return visit(carry, _Tile(group, first, (wanted <= row) & (row < end)))

        return lax.fori_loop(0, (end - start + height - 1) // height, visit_tile, carry)

    return lax.fori_loop(0, ends.size, visit_group, initial)


def _split_rows(a: Array, b: Array, ends: Array) -> Array:
    def visit(y: Array, tile: _Tile) -> Array:
        rows = jnp.where(tile.own, tile.of(a) @ b[tile.group], tile.of(y))
        return lax.dynamic_update_slice_in_dim(y, rows, tile.first, 0)

    return _fold_tiles(ends, len(a), visit, jnp.zeros((len(a), b.shape[2]), a.dtype))


def _split_inner(a: Array, b: Array, ends: Array) -> Array:
    def visit(y: Array, tile: _Tile) -> Array:
        left, right = (jnp.where(tile.own, tile.of(x), 0) for x in (a.T, b))
        return lax.dynamic_update_index_in_dim(y, y[tile.group] + left.T @ right, tile.group, 0)

    return _fold_tiles(ends, len(b), visit, jnp.zeros((ends.size, len(a), b.shape[1]), a.dtype))


def _check_groups(op: Any, a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> None:
    """torch's meta function has CUDA's limits on dtypes and strides."""
    groups = {len(x) for x in (a, b) if x.ndim == 3} | (set() if offs is None else {offs.numel()})
    for holds, what in (
        ({a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2], "2-D or 3-D factors with one inner size"),
        (a.is_floating_point() and a.dtype == b.dtype == (out_dtype or a.dtype), "one floating-point dtype"),
        (bias is None, "no bias"),
        ((offs is None) == (a.ndim == b.ndim == 3), "offsets if and only if a factor is 2-D"),
        (
            offs is None or (offs.ndim == 1 and offs.dtype in (torch.int32, torch.int64)),
            "1-D integer offsets",
        ),
        (len(groups) == 1, "one number of groups"),
    ):
        if not holds:
            raise RuntimeError(f"{op.name()}: expected {what}, for sizes {list(a.shape)} and {list(b.shape)}")


@lowering("_grouped_mm", check=_check_groups, precision=Precision.MATMUL, meta=False)
def grouped_mm(a: Array, b: Array, ends: Array | None, bias: None, out_dtype: np.dtype | None) -> Array:
    """A 3-D factor has one matrix per group. A 2-D one is cut at `ends`, along the inner axis if both are."""
    if ends is None:
        return mm(a, b)
    if a.ndim == b.ndim:
        return _split_inner(a, b, ends)
    return _split_rows(a, b, ends) if a.ndim == 2 else _split_rows(b.T, a.mT, ends).T
