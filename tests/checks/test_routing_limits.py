import torch_npu
from quantised_calls import OLD, f16, f32, i8, i32, i64, limits

V2, STATIC, MERGE = "moe_init_routing_v2", "moe_init_routing_v2/static", "moe_finalize_routing"
DROPPING = {"drop_pad_mode": 1, "expert_capacity": 4}

test_routing = limits(
    [
        ("moe_token_permute", {"indices": i64(4, 512)}, ""),
        ("moe_token_permute", {"indices": i64(4, 513)}, "top_k.value doubtful"),
        ("moe_token_unpermute", {"probs": f32(4, 0), "sorted_indices": i32(0)}, "probs.shape refused"),
        ("moe_init_routing", {"expert_idx": i64(4, 2)}, "expert_idx.dtype refused"),
        ("moe_init_routing", {"x": i8(4, 8)}, "x.dtype refused"),
        ("moe_init_routing_quant", {"expert_idx": i32(4)}, "expert_idx.rank refused"),
        (V2, {"expert_idx": i32(4)}, "expert_idx.rank refused"),
        (V2, {"expert_idx": i64(4, 2)}, "expert_idx.dtype doubtful"),
        (V2, {"quant_mode": 1, "x_dtype": torch_npu.int4}, "x_dtype.value refused"),
        (V2, {"quant_mode": 3}, "quant_mode.value doubtful"),
        (V2, {"quant_mode": 3}, "", "Ascend950"),
        (V2, {"quant_mode": 13}, "x.dtype refused", "Ascend950"),
        (V2, {"quant_mode": 13, "x": f32(4, 8)}, "", "Ascend950"),
        (V2, {"x": i8(4, 8)}, ""),
        (V2, {"x": i8(4, 8), "quant_mode": 1}, "x.dtype doubtful"),
        (V2, {"expert_num": -1}, "expert_num.value doubtful"),
        (V2, {"expert_num": 6000}, ""),
        (V2, {"expert_num": 6000, "expert_tokens_num_type": 2}, "expert_num.value doubtful"),
        (V2, DROPPING, ""),
        (V2, {**DROPPING, "expert_capacity": 5}, "expert_capacity.value doubtful"),
        (V2, {**DROPPING, "active_expert_range": [0, 2]}, "active_expert_range.value doubtful"),
        (STATIC, {"offset": None}, "offset.missing doubtful"),
        (V2, {"expert_tokens_num_flag": True}, "", OLD),
        (
            V2,
            {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1},
            "expert_tokens_num_type.value hazard",
            OLD,
        ),
        (V2, DROPPING, "drop_pad_mode.value hazard", OLD),
        ("moe_compute_expert_tokens", {"num_expert": 2049}, "num_expert.value doubtful"),
        ("moe_re_routing", {"idx_type": 1}, "idx_type.value doubtful"),
        ("moe_re_routing", {"expert_token_num_type": 0}, "expert_token_num_type.value doubtful"),
        ("moe_re_routing", {"tokens_dtype": torch_npu.float16}, "tokens_dtype.value refused"),
        ("moe_re_routing", {"tokens": f32(4, 8)}, "tokens.dtype doubtful"),
        ("moe_re_routing", {"tokens": f16(4, 16384)}, "hidden_size.value doubtful"),
        (MERGE, {"scales": f32(4, 2)}, "scales.dtype doubtful"),
        (MERGE, {"expanded_src_to_dst_row": i64(8)}, "expanded_src_to_dst_row.dtype doubtful"),
        (MERGE, {"skip1": None}, "skip1.missing doubtful"),
        (MERGE, {"skip2": None}, ""),
        (MERGE, {"skip2": f16(6)}, "skip2.shape doubtful"),
        (MERGE, {"drop_pad_mode": 1}, "expanded_permuted_rows.rank doubtful"),
        (MERGE, {"drop_pad_mode": 1, "expanded_permuted_rows": f16(3, 4, 6)}, ""),
    ]
)
