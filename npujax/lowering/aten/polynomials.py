"""The classical orthogonal polynomials, by their three-term recurrences. Each element has its own degree."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.domains import on_floats
from npujax.lowering.registry import pointwise

_State = tuple[Array, Array, Array]


class Family(NamedTuple):
    first: Callable[[Array], Array]
    """The polynomial of degree 1. That of degree 0 is 1."""
    following: Callable[[Array, Array, Array, Array], Array]
    """That of degree k + 1, from x, k, and those of degrees k and k - 1."""

    def evaluate(self, x: Array, degree: Array) -> Array:
        x, degree = jnp.broadcast_arrays(x, jnp.where(jnp.isfinite(degree), jnp.trunc(degree), -1))

        def unfinished(state: _State) -> Array:
            k, current, _ = state
            return ((k < degree) & ~jnp.isnan(current)).any()

        def step(state: _State) -> _State:
            k, current, previous = state
            following = self.following(x, k.astype(x.dtype), current, previous)
            return k + 1, jnp.where(k < degree, following, current), current

        value = lax.while_loop(unfinished, step, (jnp.int64(1), self.first(x), jnp.ones_like(x)))[1]
        return jnp.where(degree < 1, degree == 0, value)


def _register(name: str, family: Family, argument: Callable[[Array], Array] = lambda x: x) -> None:
    pointwise(f"special_{name}")(on_floats(lambda x, degree: family.evaluate(argument(x), degree)))


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    _chebyshev = Family(_first, lambda x, k, p, q: 2 * x * p - q)
    _register(f"chebyshev_polynomial_{_kind}", _chebyshev)
    _register(f"shifted_chebyshev_polynomial_{_kind}", _chebyshev, lambda x: 2 * x - 1)

_register("hermite_polynomial_h", Family(lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q))
_register("hermite_polynomial_he", Family(lambda x: x, lambda x, k, p, q: x * p - k * q))
_register(
    "laguerre_polynomial_l",
    Family(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
)
_register(
    "legendre_polynomial_p", Family(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
)
