import pytest
import torch
import torch.nn.functional as F
import torch_npu as ops
from formula import against, by_rows, int8

from against_cpu import assert_close

EXPERTS = torch.tensor([[3, 1], [1, 0], [3, 2], [1, 3], [0, 1]], dtype=torch.int32)
ORDER = EXPERTS.flatten().argsort(stable=True)
SLOTS = ORDER.argsort().int()


@pytest.mark.parametrize("kept", [None, 7, -2])
def test_permute_and_unpermute_with_gradients(kept):
    def op(x, probs, experts):
        rows, slots = ops.npu_moe_token_permute(x, experts, kept)
        return rows, slots, ops.npu_moe_token_unpermute(rows, slots, probs)

    def formula(x, probs, experts):
        order = ORDER[:kept]
        rows = x[order // 2]
        return rows, SLOTS, torch.zeros_like(x).index_add(0, order // 2, rows * probs.flatten()[order, None])

    against(op, formula, torch.randn(5, 4), torch.rand(5, 2), EXPERTS, grad=True)


def test_unpermute_refuses_an_index_out_of_range():
    with pytest.raises(IndexError, match="row 2"):
        ops.npu_moe_token_unpermute(torch.ones(2, 3).npu(), torch.tensor([0, 2]).int().npu()).cpu()


def test_a_compiled_mixture_of_experts_trains_like_a_dense_one():
    def fused(x, logits, weight):
        probs, experts, _ = ops.npu_moe_gating_top_k(logits, 2)
        rows, slots = ops.npu_moe_token_permute(x, experts)
        sizes = (experts.view(-1, 1) == torch.arange(4, device="npu")).sum(0)
        options = {"group_list": sizes, "split_item": 2, "group_type": 0, "group_list_type": 1}
        return ops.npu_moe_token_unpermute(
            ops.npu_grouped_matmul([rows], [weight], **options)[0], slots, probs
        )

    def dense(x, logits, weight):
        probs, experts = logits.softmax(1).topk(2)
        return torch.einsum("tk,ti,tkio->to", probs, x, weight[experts])

    compiled = torch.compile(fused, backend="npujax", fullgraph=True)
    against(compiled, dense, torch.randn(9, 6), torch.randn(9, 4), torch.randn(4, 6, 5), grad=True)


def test_softmax_gating_routes_and_merges_back():
    def op(x, logits, bias):
        probs, experts, choices = ops.npu_moe_gating_top_k_softmax(logits, None, 2)
        rows, slots, sorted_experts = ops.npu_moe_init_routing(x, choices, experts, 5)
        merged = ops.npu_moe_finalize_routing(
            rows * sorted_experts[:, None], x, None, bias, probs, slots, experts
        )
        return merged, ops.npu_moe_compute_expert_tokens(sorted_experts, 4)

    def formula(x, logits, bias):
        probs, experts = logits.softmax(1).topk(2)
        merged = x + (probs[..., None] * (x[:, None] * experts[..., None] + bias[experts])).sum(1)
        return merged, experts.flatten().bincount(minlength=4).cumsum(0).int()

    against(op, formula, torch.randn(5, 3), torch.randn(5, 4), torch.randn(4, 3))


def test_softmax_gating_renormalises_and_parks_finished_rows():
    def formula(x, finished):
        best, experts = x.topk(2)
        return best.softmax(-1), experts.masked_fill(finished[:, None], 6).int(), torch.zeros(0)

    against(
        lambda x, finished: ops.npu_moe_gating_top_k_softmax_v2(x, k=2, finished=finished, renorm=1),
        formula,
        *(torch.randn(3, 6), torch.tensor([False, True, False])),
    )


def test_softmax_gating_may_choose_no_expert():
    assert [t.shape for t in ops.npu_moe_gating_top_k_softmax(torch.randn(3, 6).npu(), None, 0)] == [
        (3, 0)
    ] * 3


def test_grouped_sigmoid_gating_with_gradients():
    options = {
        "k_group": 2,
        "group_count": 4,
        "group_select_mode": 1,
        "norm_type": 1,
        "routed_scaling_factor": 2.5,
    }

    def formula(x, bias):
        steered = (x.sigmoid() + bias).view(6, 4, 4)
        worst = steered.topk(2).values.sum(-1).topk(2, largest=False).indices
        experts = (
            steered.scatter(1, worst[..., None].expand(-1, -1, 4), -torch.inf).flatten(1).topk(3).indices
        )
        return F.normalize(x.sigmoid().gather(1, experts), p=1) * 2.5, experts.int()

    against(
        lambda x, bias: ops.npu_moe_gating_top_k(x, 3, bias=bias, **options)[:2],
        formula,
        *(torch.randn(6, 16), torch.randn(16)),
        grad=True,
    )


@pytest.mark.parametrize(
    ("kind", "counts"), [(0, [4, 5]), (1, [4, 1]), (2, [[1, 4], [2, 1], [0, 0], [0, 0]])]
)
def test_routing_to_a_range_of_experts_with_dynamic_quantisation(kind, counts):
    x, smooth = torch.randn(5, 8).half(), torch.rand(2, 8)
    options = {"expert_tokens_num_type": kind, "expert_tokens_num_flag": True, "active_expert_range": [1, 3]}
    results = ops.npu_moe_init_routing_v2(
        x.npu(), EXPERTS.npu(), scale=smooth.npu(), expert_num=4, quant_mode=1, **options
    )
    rows, scales = by_rows(F.pad(x[[0, 1, 3, 4, 2]] * smooth[[0, 0, 0, 0, 1]], (0, 0, 0, 5)))
    slots = torch.tensor([-1, 0, 1, -1, -1, 4, 2, -1, -1, 3], dtype=torch.int32)
    assert_close(results, (rows, slots, torch.tensor(counts), scales))


def test_a_capacity_drops_and_pads():
    x, scale = torch.randn(5, 8), torch.tensor([20.0])
    padded = F.pad(x, (0, 0, 0, 1))[torch.tensor([[1, 4], [0, 1], [2, 5], [0, 2]])]
    options = {"expert_capacity": 2, "expert_num": 4, "drop_pad_mode": 1}
    rows, slots, *_ = ops.npu_moe_init_routing_v2(x.npu(), EXPERTS.npu(), **options)
    assert_close((rows, slots), (padded, torch.tensor([6, 2, 3, 0, 7, 4, -1, -1, 1, -1]).int()))
    merged = ops.npu_moe_finalize_routing(rows, None, None, None, torch.ones(5, 2).npu(), slots, None, 3)
    assert_close(merged, x * torch.tensor([2, 2, 2, 0, 1])[:, None])
    quantised = ops.npu_moe_init_routing_quant(
        x.npu(),
        EXPERTS.npu(),
        scale=scale.npu(),
        quant_mode=0,
        expert_tokens_before_capacity_flag=True,
        **options,
    )
    assert_close(quantised, (int8(padded * scale), slots, None, torch.tensor([2, 4, 1, 3]).int(), None))


def test_re_routing_regroups_by_expert():
    order = torch.tensor([0, 3, 4, 1, 2, 5], dtype=torch.int32)
    against(
        lambda x, counts, scales: ops.npu_moe_re_routing(x, counts, per_token_scales=scales),
        lambda x, counts, scales: (x[order], scales[order], order, counts.sum(0)),
        *(torch.randn(6, 2).half(), torch.tensor([[1, 2], [2, 1]]), torch.rand(6)),
    )


def test_top_k_top_p():
    def formula(logits, p, k):
        ranks = logits.argsort(descending=True).argsort()
        probs = logits.masked_fill(ranks >= k[:, None], -torch.inf).softmax(1)
        ahead = (probs[:, None] * (ranks[:, None] < ranks[..., None])).sum(-1)
        return logits.masked_fill((ranks >= k[:, None]) | ((ahead >= p[:, None]) & (ranks > 0)), -torch.inf)

    arguments = torch.randn(4, 20), torch.tensor([0.0, 0.5, 0.9, 1.0]), torch.tensor([20, 20, 5, 3]).int()
    against(ops.npu_top_k_top_p, formula, *arguments, exact=True)


def test_gating_by_hash():
    def op(x, ids, table):
        return ops.npu_moe_gating_top_k(x, 2, input_ids=ids, tid2eid=table, norm_type=1)[:2]

    def formula(x, ids, table):
        weights = x.sigmoid().gather(1, table[ids].long())
        return weights / weights.sum(1, True), table[ids]

    against(op, formula, torch.randn(3, 4), torch.tensor([4, 0, 4]), EXPERTS, grad=True)
    with pytest.raises(IndexError, match="index 5"):
        op(torch.randn(1, 4).npu(), torch.tensor([5]).npu(), EXPERTS.npu())[0].cpu()


def test_re_routing_with_running_totals_and_scatter_indices(ideal):
    x, counts = torch.randn(6, 2), torch.tensor([[1, 2], [3, 0]], dtype=torch.int32)
    rows, _, places, ends = ops.npu_moe_re_routing(x.npu(), counts.npu(), expert_token_num_type=0, idx_type=1)
    assert_close((rows[places], ends), (x, torch.tensor([4, 6], dtype=torch.int32)))
