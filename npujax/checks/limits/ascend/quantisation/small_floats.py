"""Floats of 8 and 4 bits, which only the 950 computes in, and the quantisers that work in blocks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.checks.card import F32, FLOATS, HALVES, I32, I64, Card, tensors_in
from npujax.checks.limits.ascend.quantisation.words import DOCSTRINGS, cann, documented, named
from npujax.checks.rules import doubts, host_code, op_plugin, refuses
from npujax.config.chips import A2_AND_A3, BEFORE_950, SINCE_A2

_ON_950 = ("950",)
_FLOAT8 = ("float8_e5m2", "float8_e4m3fn", "hifloat8")
_SMALL = (torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


def _its_test(op: str) -> str:
    return op_plugin(f"test/test_custom_ops/test_{op.lstrip('_')}.py")


@documented("npu_add_quant_matmul_", families=BEFORE_950, typed=True)
@documented("npu_dynamic_dual_level_mx_quant", families=BEFORE_950, typed=True)
@documented("npu_grouped_dynamic_block_quant", families=BEFORE_950, typed=True)
@documented("npu_transpose_quant_batchmatmul", families=BEFORE_950, typed=True)
@doubts(
    "npu::npu_add_quant_matmul", source=_its_test("quant_matmul_inplace_add"), families=BEFORE_950, typed=True
)
@doubts("npu::npu_quant_max", source=DOCSTRINGS, families=BEFORE_950, typed=True)
@doubts("npu::npu_dynamic_mx_quant", source=cann("aclnnDynamicMxQuant"), families=BEFORE_950, typed=True)
@doubts("npu::npu_gelu_quant", source=cann("aclnnGeluQuant"), families=BEFORE_950, typed=True)
@refuses(
    "npu::npu_dual_level_quant_matmul",
    source=host_code("DualLevelQuantMatmul"),
    families=BEFORE_950,
    typed=True,
)
@refuses(
    "npu::npu_weight_quant_preprocess",
    source=host_code("WeightQuantPreprocess"),
    families=BEFORE_950,
    typed=True,
)
def needs_950(card: Card) -> None:
    card.fault(
        "chip", "this op, which is for the Ascend950", "npu_dynamic_quant and npu_quant_matmul in int8"
    )


for _op in (
    *("npu_add_rms_norm_dynamic_mx_quant", "npu_rms_norm_dynamic_mx_quant", "npu_anti_mx_quant"),
    *("npu_dynamic_block_mx_quant", "npu_dynamic_mx_quant_with_dual_axis", "npu_grouped_dynamic_mx_quant"),
    *("npu_swiglu_mx_quant_with_dual_axis", "_npu_swiglu_backward_mx_quant_with_dual_axis"),
    *("npu_swiglu_group_quant", "npu_swiglu_group_quant_backward"),
):  # Upstream runs their tests on that chip alone.
    doubts(f"npu::{_op}", source=_its_test(_op), families=BEFORE_950, typed=True)(needs_950)


@doubts(
    *("npu::npu_quant_fusion_attention", "npu::npu_quant_fusion_attention_backward"),
    source=_its_test("npu_quant_flash_attention_grad"),
    families=BEFORE_950,
    typed=True,
)
def attention_needs_950(card: Card) -> None:
    card.fault("chip", "this op, which is for the Ascend950", "npu_fusion_attention in float16 or bfloat16")


@refuses("npu::npu_quant_fusion_attention", source=host_code("FlashAttentionV2"))
def attention_in_hifloat8(card: Card, query_dtype: int | None) -> None:
    if card.given(query_dtype=query_dtype):
        card.value(("hifloat8",), query_dtype=named(query_dtype))


@documented("npu_quantize", families=BEFORE_950)
@documented("npu_anti_quant", families=BEFORE_950)
@documented("npu_dynamic_quant", families=BEFORE_950)
@documented("npu_rms_norm_quant", families=BEFORE_950)
@documented("npu_add_rms_norm_quant", families=BEFORE_950)
@documented("npu_weight_quant_batchmatmul", families=BEFORE_950)
@documented("npu_grouped_matmul_swiglu_quant_v2", families=BEFORE_950)
def small_floats(card: Card, arguments: dict[str, Any]) -> None:
    for name, x in arguments.items():
        kind = named(x) if type(x) is int and name.endswith(("dtype", "dst_type")) else None
        kind = next((str(t.dtype).removeprefix("torch.") for t in tensors_in(x) if t.dtype in _SMALL), kind)
        if kind and ("float8" in kind or "float4" in kind):
            card.fault(f"{name}.dtype", f"{kind} for {name}, which needs an Ascend950", "int8 or int4")


@refuses("npu::npu_dynamic_mx_quant", source=host_code("DynamicMxQuant"))
def mx_block(card: Card, block_size: int) -> None:
    card.value(range(32, 1025, 32), block_size=block_size)


@refuses("npu::npu_rms_norm_dynamic_mx_quant", source=host_code("RmsNormDynamicMxQuant"), typed=True)
@refuses("npu::npu_add_rms_norm_dynamic_mx_quant", source=host_code("AddRmsNormDynamicMxQuant"), typed=True)
@refuses("npu::npu_anti_mx_quant", source=host_code("AntiMxQuant"), typed=True)
def mx_ranks(card: Card, x: Tensor | None, x1: Tensor | None) -> None:
    card.rank(range(1, 8), x=x, x1=x1)


@refuses("npu::npu_swiglu_mx_quant", source=op_plugin("op_plugin/ops/opapi/SwigluMxQuantOpApi.cpp"))
def swiglu_numbers(card: Card, clamp_limit: float, glu_alpha: float, glu_bias: float) -> None:
    """That code also refuses swiglu_mode 2, but vllm-ascend passes it."""
    most = torch.finfo(torch.float64).max
    card.between(-most, most, clamp_limit=clamp_limit, glu_alpha=glu_alpha, glu_bias=glu_bias)
    if clamp_limit <= 0:
        card.fault("clamp_limit.value", f"clamp_limit = {clamp_limit}", "a positive one")


@documented("npu_dynamic_dual_level_mx_quant", families=_ON_950)
def dual_level(card: Card, input: Tensor) -> None:
    card.dtype(HALVES, input=input)
    card.rank(range(1, 8), input=input)
    card.not_empty(input=input)


@documented("npu_dynamic_block_quant")
def int8_blocks(card: Card, x: Tensor, dst_type: int, row_block_size: int, col_block_size: int) -> None:
    card.dtype(HALVES, x=x)
    card.value(["int8"], dst_type=named(dst_type))
    card.value([1], row_block_size=row_block_size)
    card.value([128], col_block_size=col_block_size)


@documented("npu_grouped_dynamic_block_quant", families=_ON_950)
def grouped_blocks(
    card: Card,
    x: Tensor,
    group_list: Tensor,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float,
) -> None:
    card.dtype(HALVES, x=x)
    card.dtype([I32], group_list=group_list)
    card.value(_FLOAT8, dst_type=named(dst_type))
    card.value((1, 128, 256, 512), row_block_size=row_block_size)
    card.value((64, 128, 192, 256), col_block_size=col_block_size)
    card.between(0, 32768, dst_type_max=dst_type_max)


@doubts("npu::npu_quant_max", source=DOCSTRINGS, families=_ON_950)
def quant_max(card: Card, x: Tensor, scale: Tensor, group_list: Tensor | None) -> None:
    card.dtype(FLOATS, x=x)
    card.dtype([F32], scale=scale)
    card.dtype([I64], group_list=group_list)


@documented("npu_rotate_quant", families=SINCE_A2)
def rotate_quant(
    card: Card,
    x: Tensor,
    rotation: Tensor,
    alpha: Tensor | None,
    dst_dtype: int | None,
    scale_alg: int | None,
    dst_type_max: float | None,
) -> None:
    card.dtype(HALVES, x=x)
    card.same_dtype(x=x, rotation=rotation)
    kind, size = named(dst_dtype, "int8"), rotation.shape[-1]
    if card.family in A2_AND_A3:
        card.value(("int8", "int4"), dst_dtype=kind)
        card.rank([2], x=x, rotation=rotation)
        card.between(16, 1024, rotation_size=size)
        card.value(range(128, 16001, 8), row_length=x.shape[-1])
        card.absent("on this chip", alpha=alpha)
        card.value([0], scale_alg=scale_alg, dst_type_max=dst_type_max)
        return
    card.value(("float4_e2m1fn_x2", *_FLOAT8[:2]), dst_dtype=kind)
    card.rank(range(1, 8), x=x)
    card.value((32, 64, 128), rotation_size=size)
    card.between(*((6, 12) if scale_alg == 2 else (0, 0)), dst_type_max=dst_type_max or 0)


@doubts("npu::npu_kronecker_quant", source=DOCSTRINGS, families=SINCE_A2)
def kronecker_quant(
    card: Card,
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    dst_dtype: int | None,
    dst_type_max: float | None,
) -> None:
    card.dtype(HALVES, x=x)
    card.same_dtype(x=x, kronecker_p1=kronecker_p1, kronecker_p2=kronecker_p2)
    card.between(6, 12, dst_type_max=dst_type_max or None)
    if card.family != "950":
        card.value(["int32"], dst_dtype=named(dst_dtype))
