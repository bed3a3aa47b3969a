"""Reductions. Sums are written plainly: the `split_sums` stage keeps those over several axes accurate."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from npujax.graph import Type
from npujax.lowering.axes import Fill, reducing
from npujax.lowering.domains import axis_of
from npujax.lowering.primitives import cast
from npujax.lowering.registry import Target, lowering
from npujax.precision import Precision

Dims = Sequence[int] | int | None


def axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """torch's `dim`: None or an empty list means all, and a 0-d tensor may be reduced along 0 or -1."""
    dims = (dims,) if isinstance(dims, int) else dims
    return tuple(dim % x.ndim for dim in dims) if dims and x.ndim else tuple(range(x.ndim))


def divide(x: Array, scalar: ArrayLike) -> Array:
    """A true division. XLA would multiply by the reciprocal, and the mean of 41 ones would not be 1."""
    return x / lax.optimization_barrier(jnp.full(x.shape, scalar, x.real.dtype))


def ordered(x: Array) -> Array:
    """The operand of an op that compares elements. JAX would order complex numbers, which torch refuses."""
    if jnp.iscomplexobj(x):
        raise NotImplementedError(f"{x.dtype} values have no order, so they cannot be compared or sorted")
    return x


def _count(x: Array, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes(x, dims))


@lowering("sum.dim_IntList", axes=reducing(Fill.ZERO), precision=Precision.PROMOTE, target=Target.GIVES_DTYPE)
def sum_(x: Array, dims: Dims, keepdim: bool) -> Array:
    return x.sum(axes(x, dims))


@lowering("nansum", target=Target.GIVES_DTYPE)
def nansum(x: Array, dims: Dims, keepdim: bool, *, out: Type) -> Array:
    return cast(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), out.dtype).sum(axes(x, dims))


@lowering("prod", precision=Precision.PROMOTE, target=Target.GIVES_DTYPE)
def prod(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return x.prod(axes(x, dim))


@lowering("mean", axes=reducing(None), precision=Precision.PROMOTE, target=Target.GIVES_DTYPE)
def mean(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return divide(x.sum(axes(x, dims), keepdims=True), _count(x, dims))


@lowering("trace", precision=Precision.PROMOTE)
def trace(x: Array) -> Array:
    return jnp.diagonal(x).sum()


@lowering("logsumexp", precision=Precision.PROMOTE)
def logsumexp(x: Array, dims: Dims, keepdim: bool) -> Array:
    peak = x.real.max(axes(x, dims), keepdims=True, initial=-jnp.inf)
    peak = jnp.where(jnp.isinf(peak), 0, peak)
    return jnp.log(jnp.exp(x - peak).sum(axes(x, dims), keepdims=True)) + peak


def _squared(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


@lowering("var_mean.correction", static=("correction",))
def var_mean(x: Array, dims: Dims, *, correction: float | None) -> tuple[Array, Array]:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise RuntimeError(f"std and var only support floating point and complex dtypes, not {x.dtype}")
    over, count, centre = axes(x, dims), _count(x, dims), mean(x, dims)
    deviation = x - centre
    # The second term takes out the rounding error of the mean, so that equal values have no variance.
    spread = _squared(deviation).sum(over) - divide(_squared(deviation.sum(over)), max(count, 1))
    freedom = count - (1 if correction is None else correction)
    return divide(jnp.maximum(spread, 0), max(freedom, 0)), centre


@lowering("std_mean.correction", static=("correction",))
def std_mean(x: Array, dims: Dims, *, correction: float | None) -> tuple[Array, Array]:
    variance, centre = var_mean(x, dims, correction=correction)
    return jnp.sqrt(variance), centre


@lowering("var.correction", static=("correction",))
def var(x: Array, dims: Dims, *, correction: float | None) -> Array:
    return var_mean(x, dims, correction=correction)[0]


@lowering("std.correction", static=("correction",))
def std(x: Array, dims: Dims, *, correction: float | None) -> Array:
    return std_mean(x, dims, correction=correction)[0]


def _candidates(x: Array) -> Array:
    if not x.size:
        raise RuntimeError("Expected reduction dim to be specified for input.numel() == 0")
    return ordered(x)


@lowering("amax", axes=reducing(Fill.LAST), target=Target.EXACT_DTYPE)
@lowering("max.default", axes=reducing(Fill.LAST))
def amax(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _candidates(x).max(axes(x, dims))


@lowering("amin", axes=reducing(Fill.LAST), target=Target.EXACT_DTYPE)
@lowering("min.default", axes=reducing(Fill.LAST))
def amin(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _candidates(x).min(axes(x, dims))


@lowering("aminmax", target=Target.EXACT_DTYPE)
def aminmax(x: Array, *, dim: int | None) -> tuple[Array, Array]:
    return amin(x, dim), amax(x, dim)


def _first(x: Array, value: Array, dim: int | None) -> Array:
    """The first position of an extreme, or of NaN. Two plain reductions outrun XLA's one over pairs."""
    x, axis = (x.ravel(), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    position = lax.broadcasted_iota(jnp.int64 if x.shape[axis] >> 31 else jnp.int32, x.shape, axis)
    found = (x == jnp.expand_dims(value, axis)) | jnp.isnan(x)
    return jnp.where(found, position, x.shape[axis] - 1).min(axis)


@lowering("argmax", axes=reducing(Fill.LAST))
def argmax(x: Array, dim: int | None, keepdim: bool) -> Array:
    return _first(x, amax(x, dim), dim)


@lowering("argmin", axes=reducing(Fill.LAST))
def argmin(x: Array, dim: int | None, keepdim: bool) -> Array:
    return _first(x, amin(x, dim), dim)


@lowering("max.dim", axes=reducing(Fill.LAST))
def max_dim(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amax(x, dim), argmax(x, dim, keepdim)


@lowering("min.dim", axes=reducing(Fill.LAST))
def min_dim(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return amin(x, dim), argmin(x, dim, keepdim)


@lowering("any", axes=reducing(Fill.LAST), target=Target.ANY_DTYPE)
def any_(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    """Here an empty list of dims does mean none."""
    return (x != 0).any(() if dims == () else axes(x, dims))


@lowering("all", axes=reducing(Fill.LAST), target=Target.ANY_DTYPE)
def all_(x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return ~any_(x == 0, dims)


@lowering("count_nonzero.dim_IntList")
def count_nonzero(x: Array, dims: Dims) -> Array:
    return (x != 0).sum(axes(x, dims))


@lowering("hash_tensor")
def hash_tensor(x: Array, dims: Dims, *, mode: int) -> Array:
    if mode != 0:
        raise RuntimeError(f"hash_tensor: unknown mode {mode}")
    if jnp.iscomplexobj(x):
        raise NotImplementedError(f"hash_tensor is not implemented for {x.dtype}")
    wide = x.astype(jnp.float64 if x.dtype.kind == "f" else jnp.int64)
    return lax.reduce_xor(lax.bitcast_convert_type(wide, jnp.uint64), axes(x, dims))


def p_norm(x: Array, p: float, over: tuple[int, ...]) -> Array:
    if p == 0:
        return (x != 0).sum(over).astype(x.real.dtype)
    if p == math.inf:
        return jnp.abs(x).max(over, initial=0)
    if p == -math.inf:
        return jnp.abs(x).min(over, initial=jnp.inf)
    if p == 1 or all(x.shape[axis] == 1 for axis in over):  # A lone element's power could overflow.
        return jnp.abs(x).sum(over)
    if p == 2:
        return jnp.sqrt(_squared(x).sum(over))
    return (jnp.abs(x) ** p).sum(over) ** (1 / p)


@lowering("linalg_vector_norm", static=("ord",))
@lowering("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", static=("p",))
def vector_norm(x: Array, p: float | None, dims: Dims, keepdim: bool, *, out: Type) -> Array:
    p = 2 if p is None else p
    if not _count(x, dims) and (p < 0 or p == math.inf):
        raise RuntimeError(f"cannot compute the {p} norm of no elements: the operation has no identity")
    return p_norm(x.astype(jnp.promote_types(x.dtype, out.dtype)), p, axes(x, dims))


@lowering("renorm", static=("p", "maxnorm"), meta=False)
def renorm(x: Array, p: float, dim: int, maxnorm: float) -> Array:
    """Ascend takes p=0 too, which torch's checks refuse."""
    if x.ndim < 2:
        raise RuntimeError(f"renorm: input needs at least 2 dimensions, got {x.ndim} dimensions")
    if isinstance(p, complex) or isinstance(maxnorm, complex) or p < 0 or maxnorm < 0:
        raise RuntimeError(f"renorm: p and maxnorm must be real and >= 0, but got {p} and {maxnorm}")
    if x.dtype.kind in "biu":
        raise RuntimeError(f"renorm: expected a floating-point or complex tensor, but got {x.dtype}")
    others = tuple(axis for axis in range(x.ndim) if axis != axis_of(x, dim))
    norm = jnp.expand_dims(p_norm(x, p, others), others)
    return x * jnp.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)
