"""Ascend's ops whose dropout mask has a byte per element, and the gradients that they make from it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from npujax.dispatch.define import composite
from npujax.ops.ascend_dropout import check_probability, merge_heads


def _dropped(x: Tensor, mask: Tensor, p: float) -> Tensor:
    if not x.is_floating_point() or mask.dtype != torch.uint8 or mask.numel() < x.numel():
        raise RuntimeError("dropout needs a floating-point tensor, and a uint8 mask with a byte per element")
    kept = mask.flatten()[: x.numel()].view(x.shape).bool()
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0)


@composite(schema="_dropout_with_byte_mask(Tensor self, float p) -> (Tensor, Tensor)")
def dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    check_probability(p)
    result, kept = torch.native_dropout(x, p, True)
    return result, kept.byte()


composite(
    schema="_dropout_with_byte_mask_backward(Tensor grad_output, Tensor mask, float p) -> Tensor",
    renames={"grad_output": "x"},
)(_dropped)


def _as_passed(scale: float) -> float:
    return float(np.float16(scale))


_LAYERS = "Tensor query_layer, Tensor key_layer, Tensor value_layer"
_OPTIONS = "Scalar scale, float keep_prob, bool query_transpose=False, bool key_transpose=False"
_LAST = "bool value_transpose=False, bool dx_transpose=False"
_FORWARD = f"""({_LAYERS}, Tensor attention_mask, {_OPTIONS}, bool bmm_score_transpose_a=False,
    bool bmm_score_transpose_b=False, {_LAST})"""
_THREE = "(Tensor, Tensor, Tensor)"


@composite(schema=f"npu_fused_attention_score_fwd{_FORWARD} -> {_THREE}")
def attention_score(
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    attention_mask: Tensor,
    scale: float,
    keep_prob: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the softmax, and its flat mask."""
    if query_layer.ndim != 4:
        raise RuntimeError(f"npu_fused_attention_score: expected 4 dimensions, but got {query_layer.ndim}")
    softmax = (query_layer.float() @ key_layer.float().mT * _as_passed(scale) + attention_mask).softmax(-1)
    kept, mask = dropout(softmax, 1 - keep_prob)
    result = merge_heads(kept @ value_layer.float())
    return result.to(query_layer.dtype), softmax.detach().to(query_layer.dtype), mask.flatten()


@composite(schema=f"npu_fused_attention_score{_FORWARD} -> Tensor", forwards=attention_score)
def attention_score_result(**arguments: Any) -> Tensor:
    return attention_score(**arguments)[0]


_BACKWARD = (
    f"(Tensor grad_output, Tensor softmax_output, {_LAYERS}, Tensor mask, {_OPTIONS}, {_LAST}) -> {_THREE}"
)


@composite(schema=f"npu_fused_attention_score_backward{_BACKWARD}")
def attention_score_backward(
    grad_output: Tensor,
    softmax_output: Tensor,
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    mask: Tensor,
    scale: float,
    keep_prob: float,
) -> tuple[Tensor, ...]:
    softmax, query, key, value = (x.float() for x in (softmax_output, query_layer, key_layer, value_layer))
    grad = grad_output.float().reshape(query.transpose(1, 2).shape).transpose(1, 2)
    of_softmax = _dropped(grad @ value.mT, mask, 1 - keep_prob)
    of_scores = torch._softmax_backward_data(of_softmax, softmax, -1, torch.float32) * _as_passed(scale)
    gradients = of_scores @ key, of_scores.mT @ query, _dropped(softmax, mask, 1 - keep_prob).mT @ grad
    return tuple(x.to(grad_output.dtype) for x in gradients)


@composite(schema=f"npu_fused_attention_score_grad{_BACKWARD}", forwards=attention_score_backward)
def attention_score_grad(**arguments: Any) -> tuple[Tensor, ...]:
    return tuple(map(merge_heads, attention_score_backward(**arguments)))
