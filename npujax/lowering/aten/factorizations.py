"""Cholesky, LU and QR, in LAPACK's conventions: pivots count from 1, and `info` is 0 or where it failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from npujax.lowering.checks import require
from npujax.lowering.registry import lowering


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def identity(like: Array, rows: int, columns: int) -> Array:
    return jnp.broadcast_to(jnp.eye(rows, columns, dtype=like.dtype), (*like.shape[:-2], rows, columns))


def check_matrices(op: str, *operands: Array) -> None:
    """For the ops whose dtypes torch checks only in its CPU kernels."""
    for a in operands:
        if a.ndim < 2:
            raise RuntimeError(f"{op}: input must have at least 2 dimensions, but has size {list(a.shape)}")
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            raise NotImplementedError(f"{op}: expected a floating point or complex tensor, but got {a.dtype}")
        if a.dtype != operands[0].dtype:
            raise RuntimeError(
                f"{op}: expected inputs of one dtype, but got {operands[0].dtype} and {a.dtype}"
            )


def raise_for(name: str, info: Tensor) -> None:
    """`LinAlgError` is raised at the call, at the price of a read, as on CUDA: programs catch it to try again."""
    torch.ops.aten._linalg_check_errors(info.to(torch.int32), name, is_matrix=not info.ndim)


def check_info(
    op: Any, *args: Any, results: Sequence[Tensor], check_errors: bool = False, **options: Any
) -> None:
    """For the `_ex` ops, which read nothing unless they are asked to."""
    if check_errors:
        raise_for(op.__name__.partition(".")[0].lstrip("_").replace("linalg_", "linalg."), results[-1])


def first_zero_pivot(triangle: Array) -> Array:
    """The `info` of a triangular factor."""
    pivots = diagonal(triangle)
    n = pivots.shape[-1]
    positions = jnp.where(pivots == 0, jnp.arange(1, n + 1, dtype=jnp.int32), n + 1)
    return positions.min(-1, initial=n + 1) % (n + 1)


def _try_cholesky(a: Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return factor, (diagonal(factor).real > 0).all(-1)


def _first_indefinite_minor(a: Array, definite: Array) -> Array:
    """XLA tells only that a factorization failed, so bisect on leading minors. Success costs no step."""
    n = a.shape[-1]
    order = jnp.maximum(*jnp.indices((n, n), jnp.int32, sparse=True))

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        _, ok = _try_cholesky(jnp.where(order < middle[..., None, None], a, identity(a, n, n)))
        return jnp.where(ok, middle, good), jnp.where(ok, bad, middle)

    bad = jnp.where(definite, 0, n).astype(jnp.int32)
    return lax.while_loop(lambda b: (b[1] - b[0] > 1).any(), halve, (jnp.zeros_like(bad), bad))[1]


@lowering("linalg_cholesky_ex", check=check_info)
def cholesky(a: Array, *, upper: bool) -> tuple[Array, Array] | None:
    if not a.size:
        return None
    a = adjoint(a) if upper else a
    factor, definite = _try_cholesky(a)
    return adjoint(factor) if upper else factor, _first_indefinite_minor(a, definite)


@lowering("linalg_lu_factor_ex", check=check_info)
def lu_factor(a: Array, *, pivot: bool = True) -> tuple[Array, Array, Array]:
    check_matrices("linalg.lu_factor", a)
    if not pivot:
        raise RuntimeError("linalg.lu_factor: LU without pivoting is not implemented on the npu or the CPU")
    if not a.size:
        return a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), jnp.int32), first_zero_pivot(a)
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1, first_zero_pivot(lu)


def check_pivots(pivots: Array, n: int) -> None:
    message = f"pivots must be between 1 and {n}, but got {{}}"
    require((pivots >= 1) & (pivots <= n), RuntimeError, message, pivots)


def row_order(pivots: Array, n: int) -> Array:
    """The indices for which `a[indices]` is `L @ U`."""
    return lax.linalg.lu_pivots_to_permutation(pivots.astype(jnp.int32) - 1, n)


def _permutation_matrix(pivots: Array, n: int) -> Array:
    return row_order(pivots, n)[..., None, :] == jnp.arange(n, dtype=jnp.int32)[:, None]


def _triangles(lu: Array) -> tuple[Array, Array]:
    m, k = lu.shape[-2], min(lu.shape[-2:])
    return jnp.tril(lu[..., :k], -1) + identity(lu, m, k), jnp.triu(lu[..., :k, :])


@lowering("lu_unpack")
def lu_unpack(lu: Array, pivots: Array, unpack_data: bool, unpack_pivots: bool) -> tuple[Array | None, ...]:
    permutation = None
    if unpack_pivots:
        if pivots.shape != (expected := (*lu.shape[:-2], min(lu.shape[-2:]))):
            raise ValueError(f"lu_unpack: expected pivots of size {list(expected)}, not {list(pivots.shape)}")
        check_pivots(pivots, lu.shape[-2])
        permutation = _permutation_matrix(pivots, lu.shape[-2])
    return permutation, *(_triangles(lu) if unpack_data else (None, None))


@lowering("linalg_lu")
def plu(a: Array, *, pivot: bool) -> tuple[Array, Array, Array]:
    lu, pivots, _ = lu_factor(a, pivot=pivot)
    return _permutation_matrix(pivots, a.shape[-2]), *_triangles(lu)


def _permutation_sign(pivots: Array) -> Array:
    swaps = (pivots != jnp.arange(1, pivots.shape[-1] + 1, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)
    return 1 - 2 * (swaps % 2)


def _as_torch_factors(a: Array, contiguous: Sequence[str]) -> tuple[Array, Array, Array]:
    """torch's gradient formulas expect the LU factors of the transpose if `a` is real and contiguous."""
    return lu_factor(a.mT if contiguous and not jnp.iscomplexobj(a) else a)


@lowering("_linalg_det")
def det(a: Array, *, contiguous: Sequence[str]) -> tuple[Array, Array, Array]:
    lu, pivots, _ = _as_torch_factors(a, contiguous)
    return diagonal(lu).prod(-1) * _permutation_sign(pivots), lu, pivots


@lowering("_linalg_slogdet")
def slogdet(a: Array, *, contiguous: Sequence[str]) -> tuple[Array, Array, Array, Array]:
    lu, pivots, _ = _as_torch_factors(a, contiguous)
    sign = jnp.sign(diagonal(lu)).prod(-1) * _permutation_sign(pivots)
    return sign, jnp.log(jnp.abs(diagonal(lu))).sum(-1), lu, pivots


@lowering("linalg_qr")
def qr(a: Array, mode: str) -> tuple[Array | None, Array]:
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return None if mode == "r" else q, r


@lowering("geqrf", meta=False)
def geqrf(a: Array) -> tuple[Array, Array]:
    check_matrices("torch.geqrf", a)
    transposed, tau = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, tau


@lowering("linalg_householder_product")
def householder_product(reflectors: Array, tau: Array) -> Array:
    check_matrices("torch.linalg.householder_product", reflectors)
    if not tau.size:
        return identity(reflectors, *reflectors.shape[-2:])
    return lax.linalg.householder_product(reflectors, tau)


@lowering("ormqr")
def ormqr(reflectors: Array, tau: Array, x: Array, left: bool, transpose: bool) -> Array:
    check_matrices("torch.ormqr", reflectors, x)
    if not tau.size:
        return x
    return lax.linalg.ormqr(reflectors[..., : tau.shape[-1]], tau, x, left=left, transpose=transpose)
