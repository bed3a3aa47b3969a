"""The argument checks of random ops. Their parameters are run-time values, so each call has to be checked."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch._ops import OpOverload

from npujax.dispatch import mutation
from npujax.dispatch.calls import evaluate
from npujax.dispatch.routes import handler

_INT64 = torch.iinfo(torch.int64)


def _checked(name: str, holds: Callable[..., bool], expectation: str) -> None:
    """`holds` takes the arguments after the first."""

    @handler(name)
    def check(op: OpOverload, x: Tensor, *parameters: Any, **options: Any) -> Any:
        if not holds(*parameters):
            raise RuntimeError(f"{op._opname} expects {expectation}, but found {parameters}")
        return evaluate(op, (x, *parameters), options)


_checked("normal_functional", lambda mean=0, std=1: std >= 0, "std >= 0.0")
_checked("normal.Tensor_float", lambda std=1: std >= 0, "std >= 0.0")
_checked("log_normal", lambda mean=1, std=2: std > 0, "std > 0.0")
_checked("exponential", lambda rate=1: rate > 0, "lambda > 0.0")
_checked("cauchy", lambda median=0, sigma=1: sigma > 0, "sigma > 0.0")
_checked("geometric", lambda p: 0 < p < 1, "p to be in (0, 1)")
_checked("bernoulli.p", lambda p: 0 <= p <= 1, "p to be in [0, 1]")
_checked("native_dropout", lambda p, train: train is False or 0 <= p <= 1, "p to be in [0, 1]")


@handler("uniform")
def uniform(op: OpOverload, x: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> Any:
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    largest = torch.finfo(x.dtype).max if x.is_floating_point() or x.is_complex() else math.inf
    if not all(abs(number) <= largest for number in (low, high, high - low)):
        raise RuntimeError(f"uniform_: the range from {low} to {high} is out of bounds for {x.dtype}")
    return evaluate(op, (x, low, high), options)


@handler("bernoulli.Tensor")
def bernoulli(op: OpOverload, x: Tensor, p: Tensor, **options: Any) -> Any:
    return evaluate(op, (x, p.to(x.device) if p.is_cpu else p), options)


def _digits(dtype: torch.dtype) -> int:
    """Integers up to 2 ** digits are exact in this floating-point dtype."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return max(int(info.min), _INT64.min), min(int(info.max), _INT64.max)


def _round_down(number: int, dtype: torch.dtype) -> int:
    dropped = max(number.bit_length() - _digits(dtype), 0)
    return number >> dropped << dropped


@handler("random.from")
def random_between(op: OpOverload, x: Tensor, low: int, high: int | None, **options: Any) -> Any:
    if x.is_complex():
        raise NotImplementedError(f"random_ is not implemented for {x.dtype}")
    smallest, largest = _limits(x.dtype)
    if high is None and low == _INT64.min:
        low, high = smallest, largest + 1
    elif high is None:
        high = (1 << _digits(x.dtype) if x.is_floating_point() else largest) + 1
    first, last = low, high - 1
    if x.is_floating_point():  # No draw may round to a number outside the range.
        first, last = -_round_down(-first, x.dtype), _round_down(last, x.dtype)
    if first > last:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    for name, bound in (("from", first), ("to - 1", last)):
        if not smallest <= bound <= largest:
            raise RuntimeError(f"random_: {name} is out of bounds for {x.dtype}")
    return evaluate("npujax::integers", (x, first, last), options)


@handler("random.to", "random.default")
def random_below(op: OpOverload, x: Tensor, high: int | None = None, **options: Any) -> Any:
    return random_between(op, x, 0, high, **options)


@handler("randperm.generator_out")
def randperm(op: OpOverload, n: int, *, generator: Generator | None, out: Tensor) -> Tensor:
    """torch's other overloads allocate, then call this one."""
    if n < 0:
        raise RuntimeError(f"randperm: n must be non-negative, got {n}")
    if n - 1 > (1 << _digits(out.dtype) if out.is_floating_point() else _limits(out.dtype)[1]):
        raise RuntimeError(f"randperm: n = {n} is too large for {out.dtype}")
    order = evaluate("npujax::permutation", (n, out.dtype), {"generator": generator})
    mutation.store(op.name(), [out], [order], resizing=True)
    return out


@handler("poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
def with_positional_generator(op: OpOverload, *args: Any) -> Any:
    count = len(op._schema.arguments) - 1
    return evaluate(op, args[:count], {"generator": args[count] if len(args) > count else None})


@handler("rrelu_with_noise", "rrelu_with_noise_", "rrelu_with_noise.out")
def rrelu(
    op: OpOverload,
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
    *,
    out: Tensor | None = None,
) -> Any:
    if noise.shape != x.shape:
        raise RuntimeError(f"rrelu: noise of size {list(noise.shape)} must match the input's {list(x.shape)}")
    if training:
        y = evaluate("npujax::rrelu", (x, noise, float(lower), float(upper)), {"generator": generator})
    else:
        y = torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    target = x if op._opname.endswith("_") else out
    if target is None:
        return y
    mutation.store(op.name(), [target], [y], resizing=True)
    return target
