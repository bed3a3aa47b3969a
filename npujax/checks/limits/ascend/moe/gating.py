"""Choosing experts, and filtering logits."""

from __future__ import annotations

from torch import Tensor

from npujax.checks.card import BOOL, F16, FLOATS, I32, INDICES, Card
from npujax.checks.limits.ascend.quantisation.words import DOCSTRINGS, documented
from npujax.checks.limits.ascend.reports import sglang, vllm_ascend
from npujax.checks.rules import doubts, host_code, misleads, refuses
from npujax.config.chips import A2_AND_A3

_MOST_EXPERTS = 2048


@refuses("npu::npu_moe_gating_top_k_softmax", source=host_code("MoeGatingTopKSoftmax"), typed=True)
@refuses("npu::npu_moe_gating_top_k_softmax_v2", source=host_code("MoeGatingTopKSoftmaxV2"), typed=True)
def softmax_dtypes(card: Card, x: Tensor, finished: Tensor | None) -> None:
    card.dtype(FLOATS, x=x)
    card.dtype([BOOL], finished=finished)


@refuses(
    "npu::npu_moe_gating_top_k_softmax",
    source=vllm_ascend("pull request 14131"),
    families=("310P",),
    typed=True,
)
def softmax_dtype_on_310p(card: Card, x: Tensor) -> None:
    card.dtype([F16], x=x)


@misleads("npu::npu_moe_gating_top_k_softmax", source=vllm_ascend("pull request 11391"), families=("310P",))
def softmax_tokens_on_310p(card: Card, x: Tensor) -> None:
    """The kernel overruns its buffer at 2048 tokens. The limit is the size of the fix's chunks."""
    card.between(0, 1024, tokens=x.shape[:-1].numel(), instead="split the tokens over several calls")


@documented("npu_moe_gating_top_k_softmax")
@doubts("npu::npu_moe_gating_top_k_softmax_v2", source=DOCSTRINGS, families=A2_AND_A3)
def softmax_choices(card: Card, k: int) -> None:
    card.between(0, 1024, k=k)


@refuses("npu::npu_moe_gating_top_k", source=host_code("MoeGatingTopK"), typed=True)
def top_k_dtypes(
    card: Card, x: Tensor, bias: Tensor | None, input_ids: Tensor | None, tid2eid: Tensor | None
) -> None:
    card.dtype(INDICES, input_ids=input_ids, tid2eid=tid2eid)
    card.dtype(FLOATS, x=x)
    card.same_dtype(x=x, bias=bias)


@documented("npu_moe_gating_top_k")
def top_k_groups(card: Card, x: Tensor, group_count: int, renorm: int) -> None:
    card.value([0], renorm=renorm, instead="divide the weights by their sum afterwards")
    if x.ndim == 2 and group_count > 0 and card.between(0, _MOST_EXPERTS, experts=x.shape[1]):
        size = x.shape[1] // group_count
        card.between(3, _MOST_EXPERTS, experts_per_group=size)
        if -(-size // 32) * 32 * group_count > _MOST_EXPERTS:
            accepts = f"{_MOST_EXPERTS} experts in all, with each group rounded up to a multiple of 32"
            card.fault("group_count.value", f"{group_count} groups of {size} experts", accepts)


@refuses("npu::npu_top_k_top_p", source=sglang("pull request 39609"), families=A2_AND_A3, typed=True)
@documented("npu_top_k_top_p", families=("950",), typed=True)
def top_p_dtype(card: Card, logits: Tensor, p: Tensor | None) -> None:
    card.same_dtype(logits=logits, p=p)


@documented("npu_top_k_top_p", families=(*A2_AND_A3, "950"), typed=True)
def top_k_top_p(card: Card, logits: Tensor, k: Tensor | None) -> None:
    card.dtype(FLOATS, logits=logits)
    card.dtype([I32], k=k)
