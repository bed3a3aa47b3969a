"""Norms fused with a residual addition before them, or with quantisation or an activation after."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.layers.operands import (
    expect_real,
    expect_size,
)
from npujax.lowering.ascend.layers.transformer import rms_norm
from npujax.lowering.ascend.quantisation.floats import FLOAT8
from npujax.lowering.ascend.quantisation.integers import dtype_named, quantise, quantise_rows
from npujax.lowering.ascend.quantisation.operands import expect_broadcast, expect_floats
from npujax.lowering.aten.norms import affine, moments, normalise_groups
from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.registry import Dtypes, Typed, lowering

_RESIDUAL = "Tensor x1, Tensor x2, Tensor gamma"


def _sum(x1: Array, x2: Array) -> Array:
    expect(x1.shape == x2.shape, f"the addends must have one shape, but got {x1.shape} and {x2.shape}")
    return x1 + x2


def _layer_norm(x: Array, gamma: Array, beta: Array, epsilon: float) -> tuple[Array, Array, Array]:
    first = x.ndim - gamma.ndim
    expect(
        first >= 0 and x.shape[first:] == gamma.shape == beta.shape,
        f"gamma {gamma.shape} and beta {beta.shape} must match the end of {x.shape}",
    )
    expect_floats(input=x)
    mean, variance = moments(x, tuple(range(first, x.ndim)))
    rstd = lax.rsqrt(variance + epsilon)
    return (x - mean) * rstd * gamma + beta, mean, rstd


@lowering(schema=f"npu_add_rms_norm({_RESIDUAL}, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)", wide=(1,))
def add_rms_norm(
    x1: Array, x2: Array, gamma: Array, epsilon: float, dtypes: Dtypes
) -> tuple[Array, Array, Array]:
    """What is normalised is the sum as it is returned, rounded."""
    x = _sum(x1, x2).astype(dtypes["x1"]).astype(x1.dtype)
    return *rms_norm(x, gamma, epsilon), x


@lowering(
    schema=f"npu_add_rms_norm_v2_functional({_RESIDUAL}, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    wide=(0,),
)
@lowering(
    schema="npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float epsilon=1e-06) -> Tensor",
    wide=(0,),
)
def add_rms_norm_v2(
    x1: Array, x2: Array, gamma: Array, epsilon: float, dtypes: Dtypes
) -> tuple[Array, Array, Array]:
    y, rstd, x = add_rms_norm(x1, x2, gamma, epsilon, dtypes)
    return rstd, y, x


@lowering(
    schema=f"npu_add_rms_norm_cast({_RESIDUAL}, float epsilon=1e-06) -> (Tensor, Tensor, Tensor, Tensor)",
    wide=(0, 2),
)
def add_rms_norm_cast(
    x1: Array, x2: Array, gamma: Array, epsilon: float, dtypes: Dtypes
) -> tuple[Array, ...]:
    y, rstd, x = add_rms_norm(x1, x2, gamma, epsilon, dtypes)
    return y.astype(dtypes["x1"]).astype(jnp.float32), y, rstd, x


@lowering(
    schema="npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", wide=(1,)
)
def gemma_rms_norm(x: Array, gamma: Array, epsilon: float) -> tuple[Array, Array]:
    return rms_norm(x, 1 + gamma, epsilon)


@lowering(
    schema="""npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset,
    float epsilon=1e-06, *, int? dst_dtype=None) -> Tensor"""
)
def rms_norm_quant(
    x: Array, gamma: Array, beta: Array, scale: Array, offset: Array, epsilon: float, dst_dtype: int | None
) -> Array:
    """The scale divides, as in Ascend's tests. The formula in its manual multiplies."""
    expect_real(beta=beta)
    expect_broadcast(x.shape, beta=beta.ravel(), scale=scale, offset=offset)
    y = rms_norm(x, gamma.ravel(), epsilon)[0] + beta.ravel()
    return quantise(
        y, scale, offset, dtype_named("dst_dtype", dst_dtype, ("int8", "int4", *FLOAT8)), divide=True
    )


@lowering(
    schema="""atb::_npu_quant_rms_norm(Tensor self, Tensor gamma, Tensor beta, Tensor scale, Tensor offset,
    Tensor(a!) output, float eps=1e-05) -> ()"""
)
def atb_rms_norm_quant(
    x: Array, gamma: Array, beta: Array, scale: Array, offset: Array, output: Array, eps: float
) -> Array:
    fits = output.dtype == jnp.int8 and output.shape == x.shape
    expect(fits, f"output must be int8 and have the input's shape, {x.shape}")
    return rms_norm_quant(x, gamma, beta, scale, offset, eps, None)


@lowering(
    schema=f"""npu_add_rms_norm_quant({_RESIDUAL}, Tensor scales1, Tensor? zero_points1, Tensor? beta=None,
    Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06, bool div_mode=True,
    int? dst_type=None) -> (Tensor, Tensor, Tensor)""",
    forwards=add_rms_norm,
)
def add_rms_norm_quant(
    scales1: Array,
    zero_points1: Array | None,
    beta: Array | None,
    scales2: Array | None,
    zero_points2: Array | None,
    axis: int,
    div_mode: bool,
    dst_type: int | None,
    **arguments: Any,
) -> tuple[Array, Array, Array]:
    expect_one_of("axis", axis, (-1,))
    target = dtype_named("dst_type", dst_type, ("int8", *FLOAT8))
    y, _, x = add_rms_norm(**arguments)
    expect_broadcast(y.shape, scales1=scales1, zero_points1=zero_points1, beta=beta)
    expect_broadcast(y.shape, scales2=scales2, zero_points2=zero_points2)
    y = affine(y, None, beta)
    first = quantise(y, scales1, zero_points1, target, divide=div_mode)
    if scales2 is None:
        return first, jnp.zeros_like(first), x
    return first, quantise(y, scales2, zero_points2, target, divide=div_mode), x


@lowering(
    schema=f"""npu_add_rms_norm_dynamic_quant({_RESIDUAL}, *, Tensor? smooth_scale1=None, Tensor? smooth_scale2=None,
    Tensor? beta=None, float epsilon=1e-6, bool[]? output_mask=None, int? y_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    wide=(3, 4),
    forwards=add_rms_norm,
)
def add_rms_norm_dynamic_quant(
    smooth_scale1: Array | None,
    smooth_scale2: Array | None,
    beta: Array | None,
    output_mask: tuple[bool, ...] | None,
    y_dtype: int | None,
    **arguments: Any,
) -> tuple[Array, ...]:
    """A result that is masked out is a single zero."""
    mask = output_mask or (True, smooth_scale1 is not None and smooth_scale2 is not None)
    expect(
        len(mask) == 2 and any(mask), f"output_mask must select one or both of two results, but got {mask}"
    )
    target = dtype_named("y_dtype", y_dtype, ("int8", "int4"))
    y, _, x = add_rms_norm(**arguments)
    expect_broadcast(y.shape, smooth_scale1=smooth_scale1, smooth_scale2=smooth_scale2, beta=beta)
    y = affine(y, None, beta)

    def branch(smooth: Array | None, wanted: bool) -> list[Array]:
        return [r if wanted else jnp.zeros((), r.dtype) for r in quantise_rows(affine(y, smooth), target)]

    (y1, scale1), (y2, scale2) = map(branch, (smooth_scale1, smooth_scale2), mask)
    return y1, y2, x, scale1, scale2


@lowering(
    schema=f"""npu_add_layer_norm({_RESIDUAL}, Tensor beta, float epsilon=1e-05, bool additional_output=False)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    grad=(0, 3),
    wide=(1, 2),
    ignores={"additional_output": "only asks for the last result, which is always computed here"},
)
def add_layer_norm(
    x1: Array, x2: Array, gamma: Array, beta: Array, epsilon: float, dtypes: Dtypes
) -> tuple[Typed, Array, Array, Typed]:
    x, dtype = _sum(x1, x2), jnp.promote_types(dtypes["x1"], dtypes["x2"])
    y, mean, rstd = _layer_norm(x, gamma, beta, epsilon)
    rows = *x.shape[: x.ndim - gamma.ndim], 1
    return Typed(y, dtype), mean.reshape(rows), rstd.reshape(rows), Typed(x, dtype)


@lowering(
    schema="""npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""",
    grad=(2,),
    wide=(0, 1),
)
def deep_norm(
    x: Array, gx: Array, beta: Array, gamma: Array, alpha: float, epsilon: float
) -> tuple[Array, ...]:
    y, mean, rstd = _layer_norm(_sum(alpha * x, gx), gamma, beta, epsilon)
    return mean, rstd, y


def _group_norm(
    input: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    expect(input.ndim >= 2, f"input must have at least 2 dimensions, but got {input.shape}")
    batch, channels, *rest = input.shape
    expect(groups > 0 and channels % groups == 0, f"{channels} channels do not divide into {groups} groups")
    expect_floats(input=input)
    expect_size(channels, weight=weight, bias=bias)
    return normalise_groups(input, weight, bias, batch, channels, math.prod(rest), groups, eps)


@lowering(
    schema="""npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001)
    -> (Tensor, Tensor, Tensor)"""
)
def group_norm_silu(
    input: Array, weight: Array | None, bias: Array | None, group: int, eps: float
) -> tuple[Array, Array, Array]:
    y, mean, rstd = _group_norm(input, weight, bias, group, eps)
    return y * jax.nn.sigmoid(y), mean, rstd


@lowering(
    schema="""npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, float? eps=1e-5,
    float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)""",
    grad=(0,),
)
def group_norm_swish(
    input: Array,
    num_groups: int,
    weight: Array,
    bias: Array,
    eps: float | None,
    swish_scale: float | None,
    dtypes: Dtypes,
) -> tuple[Array, Typed, Typed]:
    """The statistics have the weight's dtype."""
    y, mean, rstd = _group_norm(input, weight, bias, num_groups, 1e-5 if eps is None else eps)
    dtype = dtypes.get("weight", dtypes["input"])
    return (
        y * jax.nn.sigmoid(y if swish_scale is None else swish_scale * y),
        Typed(mean, dtype),
        Typed(rstd, dtype),
    )
