"""What linear algebra needs around its lowerings: mostly `LinAlgError`.

That error is raised at the call, at the price of a read, as on CUDA: programs catch it to retry with more
jitter or another method. The `_ex` functions, which return `info` instead, read nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.dispatch import mutation
from npujax.dispatch.calls import run
from npujax.dispatch.routes import handler

aten = torch.ops.aten

_NOT_FINITE = -4
"""The `info` with which LAPACK's SVD rejects its input."""
_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def _check_info(name: str, info: Tensor) -> None:
    aten._linalg_check_errors(info.to(torch.int32), name, is_matrix=not info.ndim)


@handler(
    "linalg_cholesky_ex", "linalg_inv_ex", "linalg_ldl_factor_ex", "linalg_lu_factor_ex", "_linalg_solve_ex"
)
def with_info(op: OpOverload, *args: Any, check_errors: bool = False, **options: Any) -> tuple[Tensor, ...]:
    results = run(op, *args, **options)
    if check_errors:
        _check_info(op._opname.lstrip("_").replace("linalg_", "linalg."), results[-1])
    return results


@handler("cholesky")
def cholesky(op: OpOverload, self: Tensor, upper: bool = False) -> Tensor:
    factor, info = aten.linalg_cholesky_ex(self, upper=upper)
    _check_info("cholesky", info)
    return factor


@handler("cholesky_inverse")
def cholesky_inverse(op: OpOverload, self: Tensor, upper: bool = False) -> Tensor:
    inverse = run(op, self, upper)
    _check_info("cholesky_inverse", run("npujax::first_zero_pivot", self))
    return inverse


@handler("_linalg_det", "_linalg_slogdet")
def determinant(op: OpOverload, a: Tensor) -> tuple[Tensor, ...]:
    """torch's gradient formulas expect the LU factors of the transpose if `a` is real and contiguous."""
    square = a.ndim >= 2 and a.shape[-2] == a.shape[-1]
    return run(op, a.mT if square and a.is_contiguous() and not a.is_complex() else a)


@handler("_linalg_svd")
def svd(op: OpOverload, a: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    results = run(op, a, *args, **options)
    _check_info("linalg.svd", a.isnan().flatten(-2).any(-1) * _NOT_FINITE)
    return results


@handler("_linalg_eigh")
def eigh(op: OpOverload, *args: Any) -> tuple[Tensor, Tensor]:
    values, vectors = run(op, *args)
    _check_info("linalg.eigh", values.isnan().any(-1))
    return values, vectors


@handler("linalg_eigvals.out")
def eigvals_out(op: OpOverload, self: Tensor, *, out: Tensor) -> Tensor:
    """Its functional form is split above autograd, so there is none to derive it from."""
    mutation.check_writable(op.name(), out)
    mutation.store(op.name(), [out], [aten._linalg_eigvals(self)], resizing=True)
    return out


@handler("linalg_lstsq")
def lstsq(
    op: OpOverload, a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One SVD serves every driver. The driver decides which results are left empty, as on the CPU."""
    driver = "gelsy" if driver is None else driver.lower()
    if driver not in _DRIVERS:
        raise RuntimeError(f"torch.linalg.lstsq: parameter `driver` should be one of {_DRIVERS}")
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"torch.linalg.lstsq: expected inputs of one dtype, but got {a.dtype} and {b.dtype}"
        )
    x, residuals, rank, values = run("npujax::lstsq", a, b, 0.0 if driver == "gels" else rcond)
    m, n = a.shape[-2:]
    by_svd = driver in ("gelsd", "gelss")
    overdetermined = m > n and (driver == "gels" or (by_svd and bool((rank == n).all())))
    return (
        x,
        residuals if overdetermined else residuals.new_empty(0),
        rank if driver != "gels" else rank.new_empty(0),
        values if by_svd else values.new_empty(0),
    )
