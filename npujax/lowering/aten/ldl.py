"""LDL factors of indefinite matrices, by Bunch–Kaufman pivoting. XLA has no such op.

The format is LAPACK's. D is made of 1×1 and 2×2 blocks, with L's multipliers below them. A pivot names, from
1, the row that was swapped with its block's last, and both pivots of a 2×2 block are negated. So that one
loop body serves both sizes, a block is always two indices, `(first, last)`, which are equal for a 1×1 one.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.aten.factorizations import check_info, check_matrices, check_pivots
from npujax.lowering.registry import lowering

_GROWTH = (1 + 17**0.5) / 8
"""The threshold that minimises the worst growth of the elements."""


def _mirror(x: Array, hermitian: bool) -> Array:
    return x.T.conj() if hermitian else x.T


def _swap(n: int, i: Array, j: Array) -> Array:
    return jnp.arange(n, dtype=jnp.int32).at[i].set(j).at[j].set(i)


def _below(a: Array, first: Array, last: Array) -> Array:
    """The two columns under a block. The second is zero under a 1×1 one."""
    columns = jnp.stack([a[:, first], jnp.where(first < last, a[:, last], 0)], 1)
    return jnp.where(jnp.arange(len(a), dtype=jnp.int32)[:, None] > last, columns, 0)


def _block_inverse(a: Array, first: Array, last: Array, hermitian: bool) -> Array:
    """A 1×1 block counts as that multiple of the 2×2 identity."""
    entries = jnp.stack([a[first, first], jnp.where(first < last, a[last, first], 0), a[last, last]])
    scale = jnp.abs(entries).max()  # Keeps the determinant in range.
    p, q, r = entries / scale
    above = _mirror(q, hermitian)
    return jnp.array([[r, -above], [-q, p]]) / ((p * r - q * above) * scale)


def _choose_pivot(a: Array, k: Array) -> tuple[Array, Array, Array]:
    """The last index of the block that starts at k, the row to swap it with, and whether column k is void."""

    def size(x: Array) -> Array:
        return jnp.abs(x.real) + jnp.abs(x.imag)

    index = jnp.arange(len(a), dtype=jnp.int32)
    column = jnp.where(index > k, size(a[:, k]), 0)
    rival = column.argmax().astype(jnp.int32)
    own, largest = size(a[k, k]), column[rival]
    across = jnp.where((index >= k) & (index != rival), size(a[rival]), 0).max()
    void = ~(jnp.maximum(own, largest) > 0)
    stays = void | (own >= _GROWTH * largest) | (own >= _GROWTH * largest * (largest / across))
    pairs = ~stays & (size(a[rival, rival]) < _GROWTH * across)
    return k + pairs, jnp.where(stays, k, rival), void


def _factor(a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    n = len(a)

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        first, a, ld, pivots, info = state
        last, row, void = _choose_pivot(a, first)
        order = _swap(n, last, row)
        a = a[order][:, order]
        columns = _below(a, first, last)
        multipliers = jnp.where(void, 0, columns @ _block_inverse(a, first, last, hermitian))
        under = jnp.arange(n, dtype=jnp.int32) > last
        for i, k in ((1, last), (0, first)):
            ld = ld.at[:, k].set(jnp.where(under, multipliers[:, i], a[:, k]))
            pivots = pivots.at[k].set(jnp.where(first < last, -(row + 1), row + 1))
        info = jnp.where(void & (info == 0), first + 1, info)
        return last + 1, a - multipliers @ _mirror(columns, hermitian), ld, pivots, info

    whole = jnp.tril(a) + _mirror(jnp.tril(a, -1), hermitian)
    whole = (whole + _mirror(whole, hermitian)) / 2 if hermitian else whole  # Makes the diagonal real.
    start: tuple[Array, ...] = (jnp.int32(0), whole, jnp.zeros_like(a), jnp.zeros(n, jnp.int32), jnp.int32(0))
    _, _, ld, pivots, info = lax.while_loop(lambda state: state[0] < n, eliminate, start)
    return jnp.tril(ld), pivots, info


def _solve(ld: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    n = len(ld)

    def down(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, x = state
        last = first + (pivots[first] < 0)
        x = x[_swap(n, last, jnp.abs(pivots[first]) - 1)]
        block = jnp.stack([first, last])
        solved = _block_inverse(ld, first, last, hermitian) @ x[block]
        return last + 1, (x - _below(ld, first, last) @ x[block]).at[block].set(solved)

    def up(state: tuple[Array, Array]) -> tuple[Array, Array]:
        last, x = state
        first = last - (pivots[last] < 0)
        x = x.at[jnp.stack([first, last])].subtract(_mirror(_below(ld, first, last), hermitian) @ x)
        return first - 1, x[_swap(n, last, jnp.abs(pivots[last]) - 1)]

    _, x = lax.while_loop(lambda state: state[0] < n, down, (jnp.int32(0), b))
    return lax.while_loop(lambda state: state[0] >= 0, up, (jnp.int32(n - 1), x))[1]


@lowering("linalg_ldl_factor_ex", check=check_info)
def ldl_factor(a: Array, *, hermitian: bool) -> tuple[Array, Array, Array] | None:
    if not a.size:
        return None
    return jnp.vectorize(functools.partial(_factor, hermitian=hermitian), signature="(n,n)->(n,n),(n),()")(a)


@lowering("linalg_ldl_solve")
def ldl_solve(ld: Array, pivots: Array, b: Array, *, hermitian: bool) -> Array:
    check_matrices("torch.linalg.ldl_solve", ld, b)
    check_pivots(jnp.abs(pivots), ld.shape[-1])
    solve = jnp.vectorize(functools.partial(_solve, hermitian=hermitian), signature="(n,n),(n),(n,k)->(n,k)")
    return solve(ld, pivots.astype(jnp.int32), b)
