"""Ascend's dropouts, which hand out their masks, and the older attention layers that are built on them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npujax.dispatch.define import composite
from npujax.ops.ascend_aliases import check_bias

_MASK_BLOCK = 128
"""A mask covers a whole number of blocks of this many elements."""
_HEAD_BLOCK = 16


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")


def _bit_mask(elements: int, p: float, device: Any) -> Tensor:
    check_probability(p)
    lots = torch.rand(elements + -elements % _MASK_BLOCK, dtype=torch.float32, device=device)
    return torch.ops.npu.npu_sign_bits_pack(lots - p, 1).flatten()


@composite(schema="_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)")
def dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return torch.ops.npu.npu_dropout_do_mask(x, _bit_mask(x.numel(), p, x.device), p)


@composite(schema="dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor")
def dropout_with_byte_mask(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.dropout(x, p, train)


@composite(
    schema="""npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim)
    -> (Tensor, Tensor, Tensor)"""
)
def add_softmax_dropout(x: Tensor, x1: Tensor, alpha: float, prob: float, dim: int) -> tuple[Tensor, ...]:
    """The mask, flat with a byte per element; the softmax of `alpha * x + x1`; and that after dropout."""
    if not 0 <= prob < 1:
        raise RuntimeError(f"npu_dropout_with_add_softmax: prob must be in [0, 1), but got {prob}")
    softmax = torch.add(x1.float(), x.float(), alpha=alpha).softmax(dim).to(x.dtype)
    result, kept = torch.native_dropout(softmax, prob, True)
    return F.pad(kept.flatten().byte(), (0, -kept.numel() % _MASK_BLOCK)), softmax.detach(), result


def merge_heads(x: Tensor) -> Tensor:
    """From (batch, heads, length, size) to one row per token."""
    return x.transpose(1, 2).flatten(2).flatten(0, 1)


@composite(
    schema="""npu_multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor query_weight,
    Tensor key_weight, Tensor value_weight, Tensor attn_mask, Tensor out_proj_weight, Tensor? query_bias,
    Tensor? key_bias, Tensor? value_bias, Tensor? out_proj_bias, Tensor? dropout_mask, int attn_head_num,
    int attn_dim_per_head, int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"""
)
def multi_head_attention(**arguments: Any) -> tuple[Tensor, ...]:
    """An attention layer on one row per token. The result comes first, then the mask and each stage on the way."""
    args = list(arguments.values())
    inputs, weights, (score_bias, out_weight), biases = args[:3], args[3:6], args[6:8], args[8:11]
    out_bias, mask, heads, size, source, target, p, softmax_in_float = args[11:]
    if any(n <= 0 or n % _HEAD_BLOCK for n in (heads, size, source, target)):
        raise RuntimeError(
            "npu_multi_head_attention: attn_head_num, attn_dim_per_head, src_len and tgt_len "
            f"must be positive multiples of {_HEAD_BLOCK}"
        )
    for bias, weight in zip((*biases, out_bias), (*weights, out_weight)):
        check_bias("npu_multi_head_attention", bias, weight)
    query, key, value = (
        F.linear(x, weight, bias).reshape(-1, length, heads, size).transpose(1, 2)
        for x, weight, bias, length in zip(inputs, weights, biases, (target, source, source))
    )
    query = query * size**-0.5
    scores = (query @ key.mT + score_bias).softmax(-1, torch.float32 if softmax_in_float else None)
    if mask is None or p == 0:
        mask = _bit_mask(scores.numel(), p, scores.device)
    kept, mask = torch.ops.npu.npu_dropout_do_mask(scores.to(value.dtype), mask, p)
    context = merge_heads(kept @ value)
    stages = (x.detach() for x in (query, key, value, scores, kept, context))
    return F.linear(context, out_weight, out_bias), mask, *stages


@composite(
    schema="""npu_multi_head_attention_backward(Tensor query, Tensor key, Tensor value, Tensor query_weight,
    Tensor key_weight, Tensor value_weight, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias,
    Tensor? value_bias, Tensor? out_proj_bias, Tensor query_res, Tensor key_res, Tensor value_res,
    Tensor attn_scores, Tensor attn_res, Tensor context, Tensor y_grad, Tensor dropout_mask, int attn_head_num,
    int attn_dim_per_head, int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    ignores=dict.fromkeys(("query_bias", "key_bias", "value_bias", "out_proj_bias"), "enters no gradient")
    | dict.fromkeys(("src_len", "softmax_use_float"), "shows in attn_scores"),
)
def multi_head_attention_backward(**arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of the four weights, the three inputs and the four biases, from the forward op's stages."""
    args = list(arguments.values())
    inputs, weights, (query, key, value, scores, kept, context, grad, mask) = args[:3], args[3:7], args[7:15]
    heads, size, target, p = args[15:]
    of_context = (grad @ weights[3]).reshape(-1, target, heads, size).transpose(1, 2)
    of_softmax = torch.ops.npu.npu_dropout_do_mask(of_context @ value.mT, mask, p)[0].to(scores.dtype)
    of_scores = torch._softmax_backward_data(of_softmax, scores, -1, scores.dtype).to(query.dtype)
    by_head = of_scores @ key * size**-0.5, of_scores.mT @ query, kept.mT @ of_context
    grads = [*map(merge_heads, by_head), grad]
    return (
        *(dy.mT @ x for dy, x in zip(grads, (*inputs, context))),
        *(dy @ weight for dy, weight in zip(grads, weights[:3])),
        *(dy.sum(0, keepdim=True) for dy in grads),
    )
