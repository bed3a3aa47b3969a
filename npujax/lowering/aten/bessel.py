"""Bessel functions, and Airy's.

XLA has only I. The others come from their power series up to `_NEAR`, and from Hankel's integral beyond it:

    K_v(z) = sqrt(pi / 2z) exp(-z) E[(1 + u / 2z)^(v - 1/2)]

Here u has the gamma distribution of shape v + 1/2, and the mean is taken by Gaussian quadrature. On the
imaginary axis, the same formula gives J + iY.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.lowering.domains import on_floats
from npujax.lowering.registry import pointwise

_NEAR = 2
_TERMS = 13
_NODES = 32
"""With these, both methods reach about 1e-14 where they meet."""


def _series(q: Array, order: float, weight: Callable[[int], float] = lambda k: 1) -> Array:
    """The sum of weight(k) q^k / (k! Γ(k + order + 1))."""
    total = jnp.zeros_like(q)
    for k in reversed(range(_TERMS)):
        total = total * q + weight(k) / (math.factorial(k) * math.gamma(k + order + 1))
    return total


def _digamma_of_successor(n: int) -> float:
    return sum(1 / k for k in range(1, n + 1)) - np.euler_gamma


def _logarithmic_series(x: Array, order: int, sign: int) -> Array:
    """What Y (with a sign of -1) and K (+1) share, for orders 0 and 1."""
    q = sign * x * x / 4
    digammas = _series(q, order, lambda k: _digamma_of_successor(k) + _digamma_of_successor(k + order))
    return (x / 2) ** order * (lax.log(x / 2) * _series(q, order) - digammas / 2)


@functools.cache
def _gamma_quadrature(shape: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights, as the eigensystem of the Laguerre polynomials' Jacobi matrix (Golub and Welsch)."""
    k = np.arange(_NODES)
    coupling = np.sqrt(k[1:] * (k[1:] + shape - 1))
    nodes, vectors = np.linalg.eigh(np.diag(2 * k + shape) + np.diag(coupling, -1))
    return nodes, vectors[0] ** 2


def _hankel_mean(inverse: Array, order: float) -> Array:
    """The mean in Hankel's integral, at z = 1 / inverse."""

    def add(total: Array, point: Array) -> tuple[Array, None]:
        node, weight = point
        return total + weight * (1 + node / 2 * inverse) ** (order - 0.5), None

    points = jnp.asarray(np.transpose(_gamma_quadrature(order + 0.5)), inverse.real.dtype)
    return lax.scan(add, jnp.zeros_like(inverse), points)[0]


def _wave(x: Array, order: float, lag: float) -> Array:
    """The mean on the imaginary axis, times exp(i (x - lag)). The difference would round large x."""
    phase = lax.complex(lax.cos(x), lax.sin(x)) * cmath.exp(-1j * lag)
    return phase * _hankel_mean(lax.complex(jnp.zeros_like(x), 1 / x), order)


def _hankel(x: Array, order: int) -> Array:
    return lax.sqrt(2 / math.pi / x) * _wave(x, order, (2 * order + 1) * math.pi / 4)


def bessel_j(x: Array, order: int) -> Array:
    near = (x / 2) ** order * _series(-x * x / 4, order)
    return jnp.where(jnp.abs(x) < _NEAR, near, jnp.sign(x) ** order * _hankel(jnp.abs(x), order).real)


def bessel_y(x: Array, order: int) -> Array:
    near = 2 / math.pi * (_logarithmic_series(x, order, -1) - order / x)
    return jnp.where(x == 0, -jnp.inf, jnp.where(x < _NEAR, near, _hankel(x, order).imag))


def scaled_bessel_k(x: Array, order: int) -> Array:
    near = (order / x - (-1) ** order * _logarithmic_series(x, order, 1)) * lax.exp(x)
    far = lax.sqrt(math.pi / 2 / x) * _hankel_mean(1 / x, order)
    return jnp.where(x == 0, jnp.inf, jnp.where(x < _NEAR, near, far))


def bessel_k(x: Array, order: int) -> Array:
    return scaled_bessel_k(x, order) * lax.exp(-x)


def scaled_bessel_i(x: Array, order: int) -> Array:
    return lax.bessel_i1e(x) if order else lax.bessel_i0e(x)


def bessel_i(x: Array, order: int) -> Array:
    return scaled_bessel_i(x, order) * lax.exp(jnp.abs(x))


for _pattern, _fn in {
    "special_bessel_j{}": bessel_j,
    "special_bessel_y{}": bessel_y,
    "special_i{}e": scaled_bessel_i,
    "special_modified_bessel_i{}": bessel_i,
    "special_modified_bessel_k{}": bessel_k,
    "special_scaled_modified_bessel_k{}": scaled_bessel_k,
}.items():
    for _order in (0, 1):
        pointwise(_pattern.format(_order))(on_floats(functools.partial(_fn, order=_order)))

pointwise("i0")(on_floats(functools.partial(bessel_i, order=0)))
pointwise("special_i1")(on_floats(functools.partial(bessel_i, order=1)))


@pointwise("special_spherical_bessel_j0")
@on_floats
def spherical_bessel_j0(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, lax.sin(x) / x))


@pointwise("special_airy_ai")
@on_floats
def airy_ai(x: Array) -> Array:
    """A Bessel function of order 1/3 in 2/3 |x|^(3/2)."""
    root = lax.sqrt(jnp.abs(x))
    z, q = 2 / 3 * jnp.abs(x) * root, x**3 / 9
    near = 3 ** (-2 / 3) * _series(q, -1 / 3) - 3 ** (-4 / 3) * x * _series(q, 1 / 3)
    far = jnp.where(x > 0, lax.exp(-z) / 2 * _hankel_mean(1 / z, 1 / 3), _wave(z, 1 / 3, math.pi / 4).real)
    return jnp.where(jnp.isinf(x), jnp.nan, jnp.where(z < _NEAR, near, far * lax.rsqrt(math.pi * root)))
