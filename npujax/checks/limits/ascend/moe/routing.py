"""Sorting tokens by expert, and merging them back."""

from __future__ import annotations

from torch import Tensor

from npujax.checks.card import BF16, F16, F32, FLOATS, HALVES, I8, I32, INDICES, Card
from npujax.checks.limits.ascend.quantisation.words import DOCSTRINGS, documented, named
from npujax.checks.rules import doubts, host_code, misleads, op_plugin, refuses
from npujax.config.chips import A2_AND_A3, BEFORE_950

_V2 = "npu_moe_init_routing_v2"
_PLAIN, _STATIC, _DYNAMIC, _INT4 = -1, 0, 1, 13
_MOST_CHOICES = 2**24 - 1


@doubts("npu::npu_moe_token_permute", source=DOCSTRINGS, families=A2_AND_A3)
def token_permute(card: Card, indices: Tensor) -> None:
    """The docstring's dtypes are left out: upstream's tests of this pair of ops use others."""
    card.between(0, _MOST_CHOICES - 1, choices=indices.numel())
    card.between(0, 512, top_k=indices.shape[1] if indices.ndim == 2 else 1)


@refuses("npu::npu_moe_token_unpermute", source=op_plugin("op_plugin/utils/KernelNpuOutputSize.cpp"))
def token_unpermute(card: Card, probs: Tensor | None) -> None:
    if probs is not None and probs.shape[1:] == (0,):
        card.fault("probs.shape", "probs without a column", "at least one expert for each token")


@refuses("npu::npu_moe_init_routing", source=host_code("MoeInitRouting"), typed=True)
def init_routing(card: Card, x: Tensor, row_idx: Tensor, expert_idx: Tensor) -> None:
    card.dtype(FLOATS, x=x)
    card.dtype([I32], row_idx=row_idx, expert_idx=expert_idx)
    card.rank([2], row_idx=row_idx, expert_idx=expert_idx)


@refuses(f"npu::{_V2}", source=host_code("MoeInitRoutingV2"), typed=True)
@refuses("npu::npu_moe_init_routing_quant", source=host_code("MoeInitRoutingQuant"), typed=True)
def table_of_choices(card: Card, expert_idx: Tensor) -> None:
    card.rank([2], expert_idx=expert_idx, instead="give one choice for each token the shape (tokens, 1)")


@refuses(f"npu::{_V2}", source=host_code("MoeInitRoutingV2"))
def int4_has_its_own_mode(card: Card, quant_mode: int, x_dtype: int | None) -> None:
    if quant_mode == _DYNAMIC and named(x_dtype) == "int4":
        card.fault("x_dtype.value", "x_dtype int4 with quant_mode=1", "int4 with quant_mode=13")


@refuses(f"npu::{_V2}", source=host_code("MoeInitRoutingV2"))
def int4_mode(card: Card, x: Tensor, scale: Tensor | None, offset: Tensor | None, quant_mode: int) -> None:
    if quant_mode == _INT4:
        card.dtype((F32, BF16), x=x)
        card.dtype([F32], scale=scale)
        card.absent("with quant_mode=13", offset=offset)


@doubts(f"npu::{_V2}", source=op_plugin(f"test/test_custom_ops/test_{_V2}.py"), families=BEFORE_950)
def modes_of_the_950(card: Card, quant_mode: int) -> None:
    """Upstream runs the tests of the others on that chip alone."""
    card.value((_PLAIN, _STATIC, _DYNAMIC), quant_mode=quant_mode)


@documented(_V2, families=("310P", *A2_AND_A3), typed=True)
def v2_dtypes(card: Card, x: Tensor, expert_idx: Tensor, scale: Tensor | None, offset: Tensor | None) -> None:
    card.dtype((F16, F32) if card.family == "310P" else (*FLOATS, I8), x=x)
    card.dtype([I32], expert_idx=expert_idx)
    card.dtype([F32], scale=scale, offset=offset)


@documented(_V2)
def v2_options(
    card: Card,
    x: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    quant_mode: int,
    active_expert_range: list[int],
) -> None:
    if x.ndim != 2 or not len(x):  # Without tokens, the kernel is not called.
        return
    least = -1 if active_expert_range else 0  # The default cannot size the counts, but a range does.
    card.between(least, 5120 if expert_tokens_num_type == 2 else 10240, expert_num=expert_num)
    if quant_mode == _STATIC:
        card.given("in static quantisation", offset=offset)
        card.shape([1], scale=scale, offset=offset)
    elif quant_mode in (_PLAIN, _DYNAMIC):
        card.absent("unless quant_mode is 0", offset=offset)
    if quant_mode != _PLAIN:
        card.dtype(FLOATS, x=x)
    if drop_pad_mode:
        card.between(1, len(x), expert_capacity=expert_capacity)
        card.value(([], [0, expert_num]), active_expert_range=list(active_expert_range))
    elif active_num < -1:
        card.fault("active_num.value", f"active_num = {active_num}", "a limit, or -1 or 0 for none")


@misleads(f"npu::{_V2}", source=host_code("MoeInitRoutingV2"), families=("310P",))
def v2_on_310p(
    card: Card,
    scale: Tensor | None,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> None:
    """This chip has an older kernel, which is told none of these."""
    card.value([_PLAIN], quant_mode=quant_mode)
    card.value([0], drop_pad_mode=drop_pad_mode, row_idx_type=row_idx_type)
    card.value(([], [0, expert_num]), active_expert_range=list(active_expert_range))
    card.absent("on this chip", scale=scale)
    if expert_tokens_num_flag:
        instead = "take differences of the cumulative counts"
        card.value([0], expert_tokens_num_type=expert_tokens_num_type, instead=instead)


@documented("npu_moe_compute_expert_tokens", families=(*A2_AND_A3, "950"))
def compute_expert_tokens(card: Card, sorted_expert_for_source_row: Tensor, num_expert: int) -> None:
    card.dtype([I32], sorted_expert_for_source_row=sorted_expert_for_source_row)
    card.between(0, _MOST_CHOICES, choices=sorted_expert_for_source_row.numel())
    card.between(1, 2048, num_expert=num_expert)


@refuses("npu::npu_moe_re_routing", source=host_code("MoeReRouting"))
def re_routed_kind(card: Card, tokens_dtype: int | None) -> None:
    card.value(("hifloat8", "float4_e2m1fn_x2", "float4_e1m2fn_x2"), tokens_dtype=named(tokens_dtype))


@documented("npu_moe_re_routing")
def re_routing_options(card: Card, expert_token_num_type: int, idx_type: int) -> None:
    card.value([1], expert_token_num_type=expert_token_num_type, instead="call cumsum on the counts")
    card.value([0], idx_type=idx_type, instead="call argsort on the indices")


@documented("npu_moe_re_routing")
def re_routing(
    card: Card, tokens: Tensor, expert_token_num_per_rank: Tensor, per_token_scales: Tensor | None
) -> None:
    card.dtype((*HALVES, I8), tokens=tokens)
    card.dtype(INDICES, expert_token_num_per_rank=expert_token_num_per_rank)
    card.dtype([F32], per_token_scales=per_token_scales)
    card.rank([1], per_token_scales=per_token_scales)
    if tokens.ndim == 2:
        card.between(1, 16383, hidden_size=tokens.shape[1])


@documented("npu_moe_finalize_routing")
def finalize_routing(
    card: Card,
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> None:
    rows, slots = expanded_permuted_rows, expanded_src_to_dst_row
    card.dtype(FLOATS, expanded_permuted_rows=rows)
    card.same_dtype(expanded_permuted_rows=rows, skip1=skip1, skip2=skip2, bias=bias, scales=scales)
    card.dtype([I32], expanded_src_to_dst_row=slots, export_for_source_row=export_for_source_row)
    card.rank([1], expanded_src_to_dst_row=slots)
    card.rank([2], export_for_source_row=export_for_source_row)
    if skip2 is not None:
        card.given("but with skip2", skip1=skip1)
    instead = "use drop_pad_mode 0 or 2 for (rows, hidden), and 1 or 3 for (experts, capacity, hidden)"
    if card.rank([3 if drop_pad_mode in (1, 3) else 2], expanded_permuted_rows=rows, instead=instead):
        tokens = len(scales) if scales is not None and scales.ndim else slots.numel() // (k or 1)
        card.shape([tokens, rows.shape[-1]], skip1=skip1, skip2=skip2)
        card.shape(["experts", rows.shape[-1]], bias=bias)
