"""What vllm-ascend 0.23 needs beyond torch_npu. Its other C++ ops have a Python road of their own."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from npujax.backend import lifecycle, private, registration
from npujax.checks.sites import thread
from npujax.integrations.imports import after_import

_ROUTING = """npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None,
    int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0,
    bool expert_tokens_num_flag=False, int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0)
    -> (Tensor, Tensor, Tensor, Tensor)"""
_GATING = """moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm,
    int norm_type, bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None)
    -> (Tensor y, Tensor expert_idx, Tensor out)"""
_SPARSE = """npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,
    float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,
    Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1,
    str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3, int pre_tokens=9223372036854775807,
    int next_tokens=9223372036854775807, int attention_mode=2, bool return_softmax_lse=False)
    -> (Tensor attention_out, Tensor softmax_max, Tensor softmax_sum)"""
_OFF = {
    # It would find out by a failing import, which Dynamo cannot trace.
    "vllm_ascend.utils": "_CUSTOM_OP_ENABLED",
    # Triton's interpreter takes milliseconds for each token of each layer, and there is another road.
    "vllm_ascend.ops.rotary_embedding": "HAS_TRITON",
}


def _define(text: str, twin: str, **renames: str) -> None:
    """The project's kernel is a variant of one of torch_npu's, whose limits it need not share."""
    library, parameters = registration.library("_C_ascend"), private.parse_schema(text).arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}

    def body(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip((p.name for p in parameters), args)) | kwargs
        thread.inside += 1
        try:
            return getattr(torch.ops.npu, twin)(**{renames.get(name, name): x for name, x in given.items()})
        finally:
            thread.inside -= 1

    library.impl(library.define(text), body, "CompositeImplicitAutograd")


def _turn_off(module: str, switch: str) -> None:
    setattr(sys.modules[module], switch, False)


def install() -> None:
    lifecycle.requested.reach()
    _define(" ".join(_ROUTING.split()), "npu_moe_init_routing_v2")
    _define(" ".join(_GATING.split()), "npu_moe_gating_top_k", bias_opt="bias")
    _define(" ".join(_SPARSE.split()), "npu_sparse_flash_attention")
    _define("npu_sign_bits_pack(Tensor input, int size) -> Tensor", "npu_sign_bits_pack", input="self")
    for module, switch in _OFF.items():
        after_import(module, functools.partial(_turn_off, module, switch))
