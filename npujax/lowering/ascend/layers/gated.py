"""GELU, and the variants of gated activations that clip or quantise."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from npujax.lowering.ascend.moe.groups import COUNTS, group_ends, per_row
from npujax.lowering.ascend.quantisation.integers import dtype_named, quantise, quantise_rows
from npujax.lowering.aten import activations
from npujax.lowering.aten.norms import affine
from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.registry import lowering

_STATIC, _DYNAMIC = range(2)


def _halves(x: Array, *, interleaved: bool = False, swapped: bool = False) -> tuple[Array, Array]:
    """What is activated, and what that multiplies."""
    expect(x.ndim and x.shape[-1] % 2 == 0, f"cannot split an axis of odd length in two: {x.shape}")
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    return (second, first) if swapped else (first, second)


def swiglu_of(x: Array, activate_left: bool = True) -> Array:
    gate, linear = _halves(x, swapped=not activate_left)
    return jax.nn.silu(gate) * linear


def _clipped(gate: Array, linear: Array, alpha: float, limit: float, bias: float) -> Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(linear, -limit, limit) + bias)


@lowering(schema="npu_gelu(Tensor self, *, str approximate='none') -> Tensor", grad=True)
def gelu(x: Array, approximate: str) -> Array:
    return activations.gelu(x, approximate=approximate)


@lowering(schema="npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def gelu_backward(grad_output: Array, x: Array, approximate: str) -> Array:
    return activations.gelu_backward(grad_output, x, approximate=approximate)


@lowering(schema="npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor")
def gelu_mul(input: Array, approximate: str) -> Array:
    gate, linear = _halves(input)
    return gelu(gate, approximate) * linear


@lowering(
    schema="""npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702,
    float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"""
)
def clipped_swiglu(
    x: Array, group_index: Array | None, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Array:
    halves = _halves(jnp.moveaxis(x, dim, -1), interleaved=interleaved)
    y = jnp.moveaxis(_clipped(*halves, alpha, limit, bias), -1, dim)
    if group_index is None:
        return y
    leading = x.shape[:dim]
    row = jnp.arange(math.prod(leading)).reshape(*leading, *[1] * (x.ndim - len(leading)))
    return jnp.where(row < group_ends(group_index, COUNTS, row.size)[-1], y, 0)


def _spread(table: Array | None, ends: Array | None, rows: int) -> Array | None:
    return table if table is None or ends is None else per_row(table, ends, rows)


@lowering(
    schema="""npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None,
    Tensor? group_index=None, bool activate_left=False, int quant_mode=0, int group_list_type=0,
    int? dst_type=None) -> (Tensor, Tensor)""",
    wide=(1,),
)
def swiglu_quant(
    x: Array,
    smooth_scales: Array | None,
    offsets: Array | None,
    group_index: Array | None,
    activate_left: bool,
    quant_mode: int,
    group_list_type: int,
    dst_type: int | None,
) -> tuple[Array, Array]:
    expect_one_of("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    target, leading = dtype_named("dst_type", dst_type, ("int8", "int4")), x.shape[:-1]
    rows = math.prod(leading)
    y = swiglu_of(x.reshape(rows, x.shape[-1]), activate_left)
    ends = None if group_index is None else group_ends(group_index, group_list_type, rows)
    y = affine(y, _spread(smooth_scales, ends, rows))
    if quant_mode == _DYNAMIC:
        y, scale = quantise_rows(y, target)
    else:
        y, scale = quantise(y, jnp.ones(()), _spread(offsets, ends, rows), target), jnp.zeros(rows, y.dtype)
    return y.reshape(*leading, y.shape[-1]), scale.reshape(leading)


@lowering(
    schema="""npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None,
    Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None,
    bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None,
    int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702,
    float glu_bias=1.0) -> (Tensor, Tensor)""",
    wide=(1,),
)
def dequant_swiglu_quant(
    x: Array,
    weight_scale: Array | None,
    activation_scale: Array | None,
    bias: Array | None,
    quant_scale: Array | None,
    quant_offset: Array | None,
    group_index: Array | None,
    activate_left: bool,
    quant_mode: int,
    dst_type: int | None,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Array, Array]:
    expect_one_of("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    expect_one_of("swiglu_mode", swiglu_mode, range(3))
    expect(x.ndim == 2, f"x must be a matrix, but got {x.shape}")
    expect(bias is None or group_index is None, "bias cannot go with group_index")
    target, rows = dtype_named("dst_type", dst_type, ("int8",)), len(x)
    ends = None if group_index is None else group_ends(group_index, COUNTS, rows)
    by_channel, smooth = _spread(weight_scale, ends, rows), _spread(quant_scale, ends, rows)
    y = affine(affine(x, None, bias).astype(jnp.float32), by_channel)
    y = y if activation_scale is None else y * activation_scale.reshape(rows, 1)
    if swiglu_mode:
        halves = _halves(y, interleaved=swiglu_mode == 1, swapped=swiglu_mode == 2 and not activate_left)
        y = _clipped(*halves, glu_alpha, clamp_limit, glu_bias)
    else:
        y = swiglu_of(y, activate_left)
    y = affine(y, smooth)
    if quant_mode == _DYNAMIC:
        return quantise_rows(y, target)
    return quantise(y, jnp.ones(()), _spread(quant_offset, ends, rows), target), jnp.zeros(rows, y.dtype)
