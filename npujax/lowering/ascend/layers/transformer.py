"""The small fused ops of a transformer layer: RMS norm, gated activations and rotary embedding."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.registry import Dtypes, Typed, lowering


def _normalised_axes(x: Array, gamma: Array) -> tuple[int, ...]:
    first = x.ndim - gamma.ndim
    expect(
        first >= 0 and x.shape[first:] == gamma.shape, f"gamma {gamma.shape} must match the end of {x.shape}"
    )
    expect(x.dtype.kind == "f", f"the input must be floating, but got {x.dtype}")
    return tuple(range(first, x.ndim))


@lowering(
    schema="npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    grad=(0,),
    wide=(1,),
)
def rms_norm(x: Array, gamma: Array, epsilon: float) -> tuple[Array, Array]:
    """The result, and the reciprocal of the root mean square over gamma's axes."""
    rstd = lax.rsqrt((x * x).mean(_normalised_axes(x, gamma), keepdims=True) + epsilon)
    return x * rstd * gamma, rstd


@lowering(
    schema="npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    wide=(1,),
)
def rms_norm_backward(dy: Array, x: Array, gamma: Array, rstd: Array) -> tuple[Array, Array]:
    axes = _normalised_axes(x, gamma)
    rstd = rstd.reshape(x.shape[: x.ndim - gamma.ndim] + (1,) * gamma.ndim)
    unit, scaled = x * rstd, dy * gamma
    dx = (scaled - unit * (scaled * unit).mean(axes, keepdims=True)) * rstd
    return dx, (dy * unit).sum(tuple(range(x.ndim - gamma.ndim)))


def _halves(x: Array, dim: int) -> list[Array]:
    expect(-x.ndim <= dim < x.ndim, f"dim {dim} is out of range for a tensor of size {x.shape}")
    expect(x.shape[dim] % 2 == 0, f"dim {dim} must have an even size, but the input has size {x.shape}")
    expect(x.dtype.kind == "f", f"the input must be floating, but got {x.dtype}")
    return jnp.split(x, 2, dim)


@lowering(schema="npu_swiglu(Tensor self, int dim=-1) -> Tensor", grad=True)
def swiglu(x: Array, dim: int) -> Array:
    gate, linear = _halves(x, dim)
    return jax.nn.silu(gate) * linear


@lowering(schema="npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def swiglu_backward(grad_output: Array, x: Array, dim: int) -> Array:
    return jax.vjp(lambda x: swiglu(x, dim), x)[1](grad_output)[0]


_GEGLU = "int dim=-1, int approximate=1, bool activate_left=False"


@lowering(schema=f"npu_geglu(Tensor self, {_GEGLU}) -> (Tensor, Tensor)", grad=(0,))
def geglu(x: Array, dim: int, approximate: int, activate_left: bool) -> tuple[Array, Array]:
    """The product, and its GELU factor."""
    expect_one_of("approximate", approximate, (0, 1))
    linear, gate = _halves(x, dim)[:: -1 if activate_left else 1]
    activated = jax.nn.gelu(gate, approximate=bool(approximate))
    return linear * activated, activated


@lowering(schema=f"npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, {_GEGLU}) -> Tensor")
def geglu_grad(
    grad_output: Array, x: Array, gelu: Array, dim: int, approximate: int, activate_left: bool
) -> Array:
    """The linear half's gradient comes from the `gelu` that is given, and the gate's from `x`."""
    expect(gelu.shape == grad_output.shape, f"gelu must be {grad_output.shape}, but got {gelu.shape}")
    (gradient,) = jax.vjp(lambda x: geglu(x, dim, approximate, activate_left)[0], x)[1](grad_output)
    step = -1 if activate_left else 1
    return jnp.concatenate([grad_output * gelu, _halves(gradient, dim)[::step][1]][::step], dim)


_ROTARY = "Tensor self, Tensor r1, Tensor r2, str rotary_mode='half'"


@lowering(schema=f"npu_rotary_mul({_ROTARY}, Tensor? rotate=None) -> Tensor", grad=True)
def rotary_mul(x: Array, r1: Array, r2: Array, rotary_mode: str, rotate: Array | None = None) -> Array:
    """`r1` holds the cosines and `r2` the sines."""
    expect(
        rotary_mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}",
    )
    first, second = _halves(x, -1)
    if rotate is not None:
        rotated = x @ rotate
    elif rotary_mode == "half":
        rotated = jnp.concatenate([-second, first], -1)
    else:
        rotated = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    result = x * r1 + rotated * r2
    expect(
        result.shape == x.shape, f"r1 {r1.shape} and r2 {r2.shape} must broadcast to the input's {x.shape}"
    )
    return result


@lowering(schema=f"npu_rotary_mul_backward(Tensor grad, {_ROTARY}) -> (Tensor, Tensor, Tensor)")
def rotary_mul_backward(
    grad: Array, x: Array, r1: Array, r2: Array, rotary_mode: str, dtypes: Dtypes
) -> list[Typed]:
    gradients = jax.vjp(lambda x, r1, r2: rotary_mul(x, r1, r2, rotary_mode), x, r1, r2)[1](grad)
    return [Typed(gradient, dtypes[name]) for gradient, name in zip(gradients, ("self", "r1", "r2"))]
