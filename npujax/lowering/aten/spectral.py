"""Eigenvalues, singular values, least squares and the matrix exponential."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor

from npujax.lowering.aten.factorizations import adjoint, check_matrices, identity, raise_for
from npujax.lowering.aten.solvers import is_vector
from npujax.lowering.checks import require
from npujax.lowering.registry import lowering


def _if_finite(decompose: Callable[[Array], Any], a: Array) -> list[Array]:
    """All NaN for a matrix that is not finite, on which an iterative solver might never stop."""
    finite = jnp.isfinite(a).all((-2, -1))

    def masked(x: Array, otherwise: float) -> Array:
        return jnp.where(jnp.expand_dims(finite, range(finite.ndim, x.ndim)), x, otherwise)

    return [masked(result, jnp.nan) for result in decompose(masked(a, 0))]


def _check_eigh(op: Any, *args: Any, results: Sequence[Tensor]) -> None:
    raise_for("linalg.eigh", results[0].isnan().any(-1))


@lowering("_linalg_eigh", check=_check_eigh)
def eigh(a: Array, uplo: str, compute_v: bool) -> tuple[Array, Array | None]:
    check_matrices("linalg.eigh", a)
    lower = jnp.tril(a if uplo.upper() == "L" else adjoint(a))
    vectors, values = _if_finite(lambda x: lax.linalg.eigh(x, symmetrize_input=False), lower)
    return values, vectors if compute_v else None


def _eig(a: Array, *, vectors: bool) -> list[Array]:
    check_matrices("linalg.eig", a)
    if a.shape[-2] != a.shape[-1]:
        raise RuntimeError(f"linalg.eig: A must be batches of square matrices, but has size {list(a.shape)}")
    require(jnp.isfinite(a), RuntimeError, "input tensor should not contain infs or NaNs")
    return _if_finite(
        lambda x: lax.linalg.eig(x, compute_left_eigenvectors=False, compute_right_eigenvectors=vectors), a
    )


@lowering("linalg_eig", meta=False)
def eig(a: Array) -> tuple[Array, ...]:
    return tuple(_eig(a, vectors=True))


@lowering("_linalg_eigvals", meta=False, forms=("linalg_eigvals.out",))
def eigvals(a: Array) -> Array:
    return _eig(a, vectors=False)[0]


def _check_svd(op: Any, a: Tensor, *args: Any, results: Sequence[Tensor], **options: Any) -> None:
    """LAPACK's SVD rejects its input with an `info` of -4."""
    raise_for("linalg.svd", a.isnan().flatten(-2).any(-1) * -4)


@lowering("_linalg_svd", check=_check_svd)
def svd(a: Array, full_matrices: bool, compute_uv: bool) -> Sequence[Array | None]:
    if compute_uv:
        return _if_finite(lambda x: lax.linalg.svd(x, full_matrices=full_matrices), a)
    return None, *_if_finite(lambda x: [lax.linalg.svd(x, compute_uv=False)], a), None


@lowering("npujax::lstsq", meta=False)
def lstsq(a: Array, b: Array, rcond: float | None) -> tuple[Array, Array, Array, Array]:
    """The solution of least norm, its squared residuals, and the rank and singular values of `a`."""
    check_matrices("torch.linalg.lstsq", a)
    if not b.ndim or a.ndim - b.ndim not in (0, 1):
        raise RuntimeError(f"torch.linalg.lstsq: other must have {a.ndim - 1} or {a.ndim} dimensions")
    vector = is_vector(a, b)
    b = b[..., None] if vector else b
    if a.shape[-2] != b.shape[-2] or any(1 != m != n != 1 for m, n in zip(a.shape[-3::-1], b.shape[-3::-1])):
        raise RuntimeError(f"torch.linalg.lstsq: sizes {list(a.shape)} and {list(b.shape)} do not match")
    eps = float(jnp.finfo(a.dtype).eps)
    rcond = eps * max(a.shape[-2:]) if rcond is None else eps if rcond < 0 else rcond
    u, s, vh = _if_finite(lambda x: lax.linalg.svd(x, full_matrices=False), a)
    kept = s > rcond * s[..., :1]
    x = adjoint(vh) @ (jnp.where(kept, 1 / s, 0)[..., None] * (adjoint(u) @ b))
    residuals = jnp.square(jnp.abs(a @ x - b)).sum(-2)
    return x[..., 0] if vector else x, residuals, kept.sum(-1, dtype=jnp.int64), s


def _taylor_exp(a: Array) -> Array:
    """Twenty terms in seven products: Horner's rule in a⁴, with cubics in `a` for coefficients."""
    square = a @ a
    powers, fourth = (identity(a, *a.shape[-2:]), a, square, square @ a), square @ square

    def cubic(degree: int) -> Array:
        return sum((x * (1 / math.factorial(degree + i)) for i, x in enumerate(powers)), jnp.zeros_like(a))

    total = cubic(16)
    for degree in (12, 8, 4, 0):
        total = total @ fourth + cubic(degree)
    return total


@lowering("linalg_matrix_exp")
def matrix_exp(a: Array) -> Array:
    """Scaling and squaring, as often as each matrix's norm needs. `jax.scipy`'s gives up at a fixed count."""
    if a.shape[-1] == 1:
        return jnp.exp(a)
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    reach = 1 if norm.dtype == jnp.float64 else 2  # The norm up to which the series is exact in this dtype.
    squarings = jnp.where(jnp.isfinite(norm), jnp.frexp(norm / reach)[1].clip(0), 0)
    small = a * jnp.ldexp(jnp.ones_like(norm), -squarings)
    return lax.fori_loop(
        0, squarings.max(), lambda i, x: jnp.where(i < squarings, x @ x, x), _taylor_exp(small)
    )
