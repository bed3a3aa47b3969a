"""Linear algebra that is made of other factorizations."""

from __future__ import annotations

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch.calls import run
from npujax.dispatch.define import composite, host
from npujax.lowering.aten.factorizations import raise_for

aten = torch.ops.aten

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


@composite("cholesky")
def cholesky(op: OpOverload, self: Tensor, upper: bool = False) -> Tensor:
    factor, info = aten.linalg_cholesky_ex(self, upper=upper)
    raise_for("cholesky", info)
    return factor


@host("linalg_lstsq")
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
