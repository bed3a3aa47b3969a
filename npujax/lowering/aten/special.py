"""Error functions, gamma functions, and the terms of entropies."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.special
from jax import Array, lax

from npujax.graph import Type
from npujax.lowering.domains import on_floats, on_reals
from npujax.lowering.registry import pointwise
from npujax.precision import Precision

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "special_ndtri": jax.scipy.special.ndtri,
}
for _name, _fn in _FUNCTIONS.items():
    pointwise(_name)(on_floats(lambda x, *, _fn=_fn: _fn(x)))


@pointwise("special_erfcx")
@on_floats
def erfcx(x: Array) -> Array:
    """exp(x²) erfc(x). From 5 on, before either factor leaves the range, by Laplace's continued fraction."""
    fraction = x
    for k in range(14, 0, -1):
        fraction = x + k / 2 / fraction
    return jnp.where(x < 5, lax.exp(x * x) * lax.erfc(x), 1 / math.sqrt(math.pi) / fraction)


@pointwise("special_log_ndtr")
@on_floats
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, lax.log(erfcx(-t) / 2) - t * t, lax.log1p(-lax.erfc(t) / 2))


@pointwise("digamma")
@on_floats
def digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, lax.digamma(x))


@pointwise("special_zeta")
@on_floats
def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's sum of (q + k)^-s. XLA's diverges for q well below 0, so the negative terms are mirrored."""
    s, q = jnp.broadcast_arrays(s, q)
    starts = jnp.stack([jnp.where(q > 0, q, q - jnp.floor(q)), jnp.ceil(q) - q, 1 - q])
    positive, mirrored, beyond = lax.zeta(jnp.broadcast_to(s, starts.shape), starts)
    total = jnp.where(q > 0, positive, positive + (-1.0) ** s * (mirrored - beyond))
    pole = (s == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.where(s < 1, jnp.nan, jnp.where(pole, jnp.inf, total))


@pointwise("polygamma")
def polygamma(n: int, x: Array) -> Array:
    if n == 0:
        return digamma(x)
    factorial = math.factorial(n) if n <= 170 else math.inf
    return (-1.0) ** (n + 1) * factorial * zeta(jnp.full_like(x, n + 1), x)


@pointwise("mvlgamma", precision=Precision.WIDEN)
@on_reals
def mvlgamma(x: Array, p: int, *, out: Type) -> Array:
    if p < 1:
        raise RuntimeError(f"mvlgamma: p has to be greater than or equal to 1, not {p}")
    x = x.astype(out.dtype)
    total = lax.fori_loop(0, p, lambda j, t: t + lax.lgamma(x - j.astype(x.dtype) / 2), jnp.zeros_like(x))
    return total + p * (p - 1) / 4 * math.log(math.pi)


def _incomplete_gamma(fn: Callable[[Array, Array], Array], a: Array, x: Array, *, at_zero: int) -> Array:
    """`fn` runs from `at_zero` to its complement as x grows. It is spared the limits, where it may hang."""
    a, x = jnp.broadcast_arrays(a, x)
    none, whole = (x == 0) | jnp.isposinf(a), (a == 0) | jnp.isposinf(x)
    undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & none)
    limit = none | whole | undefined
    # The factor x^a e^-x / Γ(a) is formed from logarithms, which cancel too much for fp32 once a is large.
    inside = fn(*(jnp.where(limit, 1, operand).astype(jnp.float64) for operand in (a, x)))
    return jnp.where(undefined, jnp.nan, jnp.where(none, at_zero, jnp.where(whole, 1 - at_zero, inside)))


@pointwise("igamma")
@on_floats
def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(lax.igamma, a, x, at_zero=0)


@pointwise("igammac")
@on_floats
def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(lax.igammac, a, x, at_zero=1)


@pointwise("special_entr")
@on_floats
def entr(x: Array) -> Array:
    return jnp.where(x < 0, -jnp.inf, jnp.where(x == 0, 0, -x * lax.log(x)))


@pointwise("xlogy")
@on_floats
def xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * lax.log(y))


@pointwise("special_xlog1py")
@on_floats
def xlog1py(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * lax.log1p(y))


@pointwise("logit")
@on_floats
def logit(x: Array, eps: float | None) -> Array:
    if eps is not None and eps >= 0:
        low = jnp.asarray(eps, x.dtype)
        x = jnp.where(x < low, low, jnp.minimum(x, 1 - low))
    return lax.log(x / (1 - x))


@pointwise("logit_backward")
def logit_backward(grad: Array, x: Array, eps: float | None) -> Array:
    low, outside = (0.0, jnp.nan) if eps is None or eps < 0 else (eps, 0.0)
    return jnp.where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)))
