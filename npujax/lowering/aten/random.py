"""Random ops. The key comes from the device's seed and offset, which are run-time arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.scipy import special, stats
from torch import Tensor

from npujax.graph import Type
from npujax.lowering import checks, splitmix
from npujax.lowering.domains import expect_float
from npujax.lowering.primitives import cast, tangent
from npujax.lowering.registry import F, lowering
from npujax.precision import Precision, compute_dtype, is_float

Number = Array | float


def _fills(name: str, *parameters: str, check: Callable[..., None] | None = None) -> Callable[[F], F]:
    """An op that overwrites `self`. Its parameters keep their 64 bits, since `self` may hold integers."""
    options: dict[str, Any] = {"shape_only": ("self",), "runtime": parameters, "keep": parameters}
    return lowering(name, check=check, precision=Precision.EXACT, meta=False, **options)


def _expects(expectation: str, holds: Callable[..., bool]) -> Callable[..., None]:
    """Parameters are run-time values, so each call is checked. `holds` takes the arguments after the first."""

    def check(op: Any, x: Tensor, *parameters: Any, **options: Any) -> None:
        if not holds(*parameters):
            raise RuntimeError(f"{op.name()} expects {expectation}, but found {parameters}")

    return check


def _floating(name: str, x: Type | Array) -> np.dtype:
    """The dtype to draw in."""
    expect_float(name, x)
    return compute_dtype(x.dtype)


def _parts(x: Type, draw: Callable[[Type], Array]) -> Array:
    """A complex tensor, whose real and imaginary parts are drawn alike."""
    return lax.complex(*draw(Type((2, *x.shape), np.finfo(x.dtype).dtype)))


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise RuntimeError(f"the sizes {' and '.join(str(list(s)) for s in shapes)} must match") from None


def _check_range(op: Any, x: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> None:
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    largest = torch.finfo(x.dtype).max if x.is_floating_point() or x.is_complex() else math.inf
    if not all(abs(number) <= largest for number in (low, high, high - low)):
        raise RuntimeError(f"uniform_: the range from {low} to {high} is out of bounds for {x.dtype}")


@_fills("uniform", "from", "to", check=_check_range)
def uniform(x: Type, low: Number, high: Number, *, rng: Array) -> Array:
    if x.dtype.kind == "c":
        return _parts(x, lambda part: uniform(part, low, high, rng=rng))
    dtype = _floating("uniform_", x)
    start, end = (cast(jnp.asarray(bound), x.dtype).astype(dtype) for bound in (low, high))
    drawn = (start + splitmix.unit(rng, x.shape, dtype) * (end - start)).astype(x.dtype)
    # What rounds up to the excluded end goes to the start, which has only half a rounding interval.
    return jnp.where(drawn < end, drawn, start.astype(x.dtype))


@_fills("normal_functional", "mean", "std", check=_expects("std >= 0.0", lambda mean=0, std=1: std >= 0))
def normal(x: Type, mean: Number, std: Number, *, rng: Array, ideal: bool = True) -> Array:
    if x.dtype.kind == "c":
        return _parts(x, lambda part: normal(part, mean, std * math.sqrt(0.5), rng=rng))
    is_cut = not ideal and x.dtype.kind in "biu"  # A card fills integers too, as upstream's tests show.
    dtype = np.dtype(np.float32) if is_cut else _floating("normal_", x)
    noise = splitmix.normal(rng, x.shape, dtype)
    return (jnp.asarray(mean, dtype) + jnp.asarray(std, dtype) * noise).astype(x.dtype)


@lowering(
    "normal.Tensor_float", meta=False, runtime=("std",), check=_expects("std >= 0.0", lambda std=1: std >= 0)
)
def normal_around(mean: Array, std: Number, *, rng: Array) -> Array:
    noise = normal(Type(_broadcast(mean.shape, jnp.shape(std)), mean.dtype), 0.0, 1.0, rng=rng)
    return (mean + std * noise).astype(mean.dtype)


@lowering("normal.Tensor_Tensor", meta=False)
@lowering("normal.float_Tensor", meta=False, runtime=("mean",))
def normal_spread(mean: Array, std: Array, *, rng: Array) -> Array:
    if std.dtype.kind == "c":
        raise RuntimeError("normal expects standard deviation to be non-complex")
    checks.require(std >= 0, RuntimeError, "normal expects all elements of std >= 0.0")
    return normal_around(mean, std, rng=rng)


@_fills("log_normal", "mean", "std", check=_expects("std > 0.0", lambda mean=1, std=2: std > 0))
def log_normal(x: Type, mean: Number, std: Number, *, rng: Array) -> Array:
    return jnp.exp(normal(Type(x.shape, _floating("log_normal_", x)), mean, std, rng=rng)).astype(x.dtype)


@_fills("exponential", "lambd", check=_expects("lambda > 0.0", lambda rate=1: rate > 0))
def exponential(x: Type, rate: Number, *, rng: Array) -> Array:
    dtype = _floating("exponential_", x)
    return (splitmix.exponential(rng, x.shape, dtype) / jnp.asarray(rate, dtype)).astype(x.dtype)


@_fills("cauchy", "median", "sigma", check=_expects("sigma > 0.0", lambda median=0, sigma=1: sigma > 0))
def cauchy(x: Type, median: Number, sigma: Number, *, rng: Array) -> Array:
    dtype = _floating("cauchy_", x)
    noise = tangent(math.pi * (splitmix.open_unit(rng, x.shape, dtype) - 0.5))
    return (jnp.asarray(median, dtype) + jnp.asarray(sigma, dtype) * noise).astype(x.dtype)


@_fills("geometric", "p", check=_expects("p to be in (0, 1)", lambda p: 0 < p < 1))
def geometric(x: Type, p: Array, *, rng: Array) -> Array:
    if x.dtype.kind in "bc":
        raise NotImplementedError(f"geometric_ is not implemented for {x.dtype}")
    return cast(jnp.ceil(splitmix.exponential(rng, x.shape, jnp.float64) / -jnp.log1p(-p)), x.dtype)


def _chance(rng: Array, shape: tuple[int, ...], p: Number) -> Array:
    """True with probability p."""
    return splitmix.unit(rng, shape, jnp.float32) < jnp.asarray(p, jnp.float32)


@_fills("bernoulli.p", "p", check=_expects("p to be in [0, 1]", lambda p: 0 <= p <= 1))
def bernoulli(x: Type, p: Number, *, rng: Array) -> Array:
    if x.dtype.kind == "c":
        raise NotImplementedError(f"bernoulli_ is not implemented for {x.dtype}")
    return _chance(rng, x.shape, p).astype(x.dtype)


@_fills("bernoulli.Tensor", "p")
def bernoulli_each(x: Type, p: Array, *, rng: Array) -> Array:
    p = p.astype(_floating("bernoulli", p))
    if _broadcast(x.shape, p.shape) != x.shape:
        raise RuntimeError(f"bernoulli_: p of size {list(p.shape)} does not expand to {list(x.shape)}")
    checks.require((p >= 0) & (p <= 1), RuntimeError, "Expected p_in >= 0 && p_in <= 1 to be true")
    return bernoulli(x, p, rng=rng)


@lowering("bernoulli.default", precision=Precision.EXACT, meta=False)
def bernoulli_of(p: Array, *, rng: Array) -> Array:
    return bernoulli_each(Type(p.shape, p.dtype), p, rng=rng)


@_fills("npujax::integers", "first", "last")
def integers(self: Type, first: Array, last: Array, *, rng: Array) -> Array:
    """Both ends are included. The count wraps to 0 for the whole range of int64."""
    count, bits = (last - first + 1).astype(jnp.uint64), splitmix.bits(rng, self.shape)
    return cast(first + jnp.where(count == 0, bits, lax.rem(bits, count)).astype(jnp.int64), self.dtype)


@lowering("npujax::permutation", precision=Precision.EXACT, meta=False)
def permutation(n: int, dtype: np.dtype, *, rng: Array) -> Array:
    # The generator is a bijection of the index, so there are no ties to bias the order.
    return jnp.argsort(splitmix.bits(rng, (n,)), stable=False).astype(dtype)


@lowering("multinomial", meta=False)
def multinomial(weights: Array, count: int, replacement: bool, *, rng: Array) -> Array:
    if weights.ndim not in (1, 2):
        raise RuntimeError("multinomial: prob_dist must be 1 or 2 dim")
    if not is_float(weights.dtype):
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {weights.dtype}")
    if count <= 0:
        raise RuntimeError("multinomial: cannot sample n_sample <= 0 samples")
    if count > weights.shape[-1] and not (replacement and weights.shape[-1]):
        raise RuntimeError(
            "multinomial: cannot sample n_sample > prob_dist.size(-1) samples without replacement"
        )
    if weights.shape[-1] > 1 << 24:
        raise RuntimeError("multinomial: number of categories cannot exceed 2^24")
    valid = (weights >= 0) & (weights < jnp.inf)
    checks.require(valid, RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
    possible = (weights != 0).any(-1)
    checks.require(possible, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and count > 1:
        edges = jnp.cumsum(weights.astype(jnp.float64), -1)
        points = splitmix.unit(rng, (*weights.shape[:-1], count), jnp.float64) * edges[..., -1:]
        search = jnp.vectorize(lambda e, p: jnp.searchsorted(e, p, side="right"), signature="(n),(k)->(k)")
        return search(edges, points).astype(jnp.int64)
    # A race of exponential clocks that tick at the rates `weights`: the order of arrival is the sample.
    speed = jnp.log(weights) - jnp.log(splitmix.exponential(rng, weights.shape, weights.dtype))
    return (speed.argmax(-1, keepdims=True) if count == 1 else lax.top_k(speed, count)[1]).astype(jnp.int64)


@lowering("poisson", meta=False)
def poisson(rate: Array, generator: None, *, rng: Array) -> Array:
    _floating("poisson", rate)
    checks.require(rate >= 0, RuntimeError, "invalid Poisson rate, expected rate to be non-negative")
    # JAX samples in fp32, whose acceptance test is noise at large rates. There the normal limit is closer.
    large = rate > 1e4
    counted = jax.random.poisson(splitmix.fork(rng, 0), jnp.where(large | ~(rate >= 0), 0, rate))
    z = splitmix.normal(splitmix.fork(rng, 1), rate.shape, rate.dtype)
    return jnp.where(
        large, jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6), counted.astype(rate.dtype)
    )


@lowering("binomial", meta=False)
def binomial(count: Array, p: Array, generator: None, *, rng: Array) -> Array:
    if not (is_float(count.dtype) and is_float(p.dtype)):
        raise ValueError(f"binomial only supports floating-point dtypes, got: {count.dtype} and {p.dtype}")
    trials, chance = jnp.maximum(count, 0).astype(jnp.float64), jnp.clip(p, 0, 1).astype(jnp.float64)
    shape = _broadcast(count.shape, p.shape)
    return jax.random.binomial(rng, trials, chance, shape, jnp.float64).astype(count.dtype)


def _log_gamma(rng: Array, alpha: Array) -> Array:
    """Logarithms of gamma variates, by Marsaglia and Tsang's method. Each round redraws the rejected ones."""
    shape, dtype = alpha.shape, jnp.float64
    alpha = alpha.astype(dtype)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        draw, cubes, pending = state
        z = splitmix.normal(splitmix.fork(rng, draw), shape, dtype)
        slack = splitmix.exponential(splitmix.fork(rng, draw + 1), shape, dtype)
        v = (1 + z * lax.rsqrt(9 * d)) ** 3
        rejected = (v <= 0) | (z * z / 2 + d * (1 - v + jnp.log(v)) + slack < 0)  # NaN ends the loop.
        return draw + 2, jnp.where(pending, v, cubes), pending & rejected

    start = (jnp.int64(1), jnp.ones(shape, dtype), jnp.ones(shape, bool))
    _, cubes, _ = lax.while_loop(lambda state: state[2].any(), attempt, start)
    boost = jnp.where(alpha < 1, splitmix.exponential(splitmix.fork(rng, 0), shape, dtype) / alpha, 0)
    return jnp.log(d * cubes) - boost


@lowering("_standard_gamma", precision=Precision.EXACT, meta=False)
def gamma(alpha: Array, generator: None, *, rng: Array) -> Array:
    _floating("gamma", alpha)
    return jnp.maximum(cast(jnp.exp(_log_gamma(rng, alpha)), alpha.dtype), jnp.finfo(alpha.dtype).tiny)


@lowering("_sample_dirichlet", precision=Precision.EXACT, meta=False)
def dirichlet(alpha: Array, generator: None, *, rng: Array) -> Array:
    _floating("dirichlet", alpha)
    limits = jnp.finfo(alpha.dtype)
    shares = cast(jax.nn.softmax(_log_gamma(rng, alpha), -1 if alpha.ndim else None), alpha.dtype)
    return jnp.clip(shares, limits.tiny, 1 - limits.epsneg).astype(alpha.dtype)


@lowering("_standard_gamma_grad", meta=False)
def gamma_grad(alpha: Array, sample: Array) -> Array:
    return lax.random_gamma_grad(alpha, sample)


@lowering("_dirichlet_grad", meta=False)
def dirichlet_grad(sample: Array, alpha: Array, total: Array) -> Array:
    """-(d cdf / d alpha) / pdf / (1 - x) of a beta variate. The derivative has no closed form."""
    x, a, b = (t.astype(jnp.float64) for t in (sample, alpha, total))
    b, step = b - a, 1e-5 * jnp.minimum(a, jnp.sqrt(a))
    nearby = jnp.stack([a - step, a + step])
    upper = x > a / (a + b)  # The smaller tail keeps its digits.
    tails = special.betainc(
        jnp.where(upper, b, nearby), jnp.where(upper, nearby, b), jnp.where(upper, 1 - x, x)
    )
    slope = jnp.where(upper, 1, -1) * (tails[1] - tails[0]) / (2 * step)
    return (slope / stats.beta.pdf(x, a, b) / (1 - x)).astype(sample.dtype)


@lowering(
    "native_dropout",
    meta=False,
    runtime=("p",),
    keep=("p",),
    check=_expects("p to be in [0, 1]", lambda p, train: train is False or 0 <= p <= 1),
)
def dropout(x: Array, p: Array, train: bool | None, *, rng: Array) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    if x.dtype.kind in "biu":
        raise RuntimeError(f"dropout: result type Float can't be cast to the desired output type {x.dtype}")
    kept = _chance(rng, x.shape, 1 - p)
    return dropout_backward(x, kept, jnp.where(p == 1, 0, 1 / (1 - p)).astype(x.dtype)), kept


@lowering("native_dropout_backward", meta=False, runtime=("scale",))
def dropout_backward(grad: Array, kept: Array, scale: Array) -> Array:
    return grad * jnp.where(kept, scale, 0)


@lowering("npujax::rrelu", meta=False, runtime=("lower", "upper"), mutates=("noise",), shape_only=("noise",))
def rrelu(x: Array, noise: Type, lower: Array, upper: Array, *, rng: Array) -> tuple[Array, Array]:
    slope = lower + (upper - lower) * splitmix.unit(rng, x.shape, _floating("rrelu", x))
    slope = jnp.where(x <= 0, slope, 1)
    return x * slope, slope
