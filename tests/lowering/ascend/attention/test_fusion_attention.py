import numpy as np
import pytest
import torch
import torch_npu
from attention_formula import attention, by_sequence, causal, scores_of, triangle

import npujax
from against_cpu import assert_close, check, gradients
from npujax.lowering.ascend.attention import attending

LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
I, J = torch.arange(5)[:, None], torch.arange(7)  # noqa: E741


def qkv(dtype=torch.float32):
    return [torch.randn(size).to(dtype) for size in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6))]


def fused(q, k, v, layout="BNSD", **options):
    return torch_npu.npu_fusion_attention(q, k, v, 4, layout, scale=0.3, **options)


@pytest.mark.parametrize(
    ("layout", "dtype"), list(zip(LAYOUTS, [torch.float32, torch.float16, torch.bfloat16, torch.float32]))
)
def test_layouts(layout, dtype):
    arrange = LAYOUTS[layout]

    def fn(*xs):
        if xs[0].is_cpu:
            return arrange(attention(*(x.float() for x in xs), 0.3)).to(dtype)
        return fused(*map(arrange, xs), layout)[0]

    check(fn, *qkv(dtype), grad=True)


@pytest.mark.parametrize("sparse_mode", range(7))
def test_sparse_modes(sparse_mode):
    full = torch.rand(2, 1, 5, 7) < 0.4
    full[0, 0, 1] = True
    hidden = [
        full | (J < I - 2) | (J > I + 1),
        full,
        J > I,
        J > I + 2,
        (J < I) | (J > I + 3),
        full,
        (J > I + 2) & (torch.tensor([4, 6]).view(2, 1, 1, 1) <= J),
    ][sparse_mode]
    mask = full.npu() if sparse_mode in (0, 1, 5) else triangle()
    if sparse_mode == 6:
        mask = torch.cat([mask, (torch.arange(2048) >= 1024).expand(1024, -1).npu()])
    options = {
        "atten_mask": mask,
        "sparse_mode": sparse_mode,
        "pre_tockens": 2,
        "next_tockens": 1,
        "prefix": [4, 6],
    }
    check(
        lambda *xs: attention(*xs, 0.3, hidden) if xs[0].is_cpu else fused(*xs, **options)[0],
        *qkv(),
        grad=True,
    )


@pytest.mark.parametrize("size", [(2, 4, 5, 7), (2, 4, 1, 7), (1, 4, 5, 7)])
def test_pse_is_added_before_the_scale(size):
    def fn(q, k, v, pse):
        return attention(q, k, v, 0.3, bias=0.3 * pse) if q.is_cpu else fused(q, k, v, pse=pse)[0]

    check(fn, *qkv(), torch.randn(size), grad=True)


def test_compressed_alibi():
    q, k, v = torch.randn(3, 1, 4, 1030, 2)
    pse = -torch.rand(1, 4, 1, 1) * (torch.arange(1030)[:, None] - torch.arange(1030)).abs()
    result = fused(
        q.npu(), k.npu(), v.npu(), pse=pse[:, :, -1024:].npu(), atten_mask=triangle(), sparse_mode=2
    )
    assert_close(result[0], attention(q, k, v, 0.3, causal(1030, 1030), 0.3 * pse))


def test_sink():
    def fn(q, k, v, sink):
        if not q.is_cpu:
            return fused(q, k, v, sink=sink)[0]
        scores = torch.cat([scores_of(q, k, 0.3), sink.view(4, 1, 1).expand(2, 4, 5, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v.repeat_interleave(2, 1)

    check(fn, *qkv(), torch.randn(4), grad=True)


def packed():
    return torch.randn(7, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)


def test_packed_sequences_in_blocks(mode, monkeypatch):
    monkeypatch.setattr(attending, "MAX_SCORES", 110)
    lengths = {"actual_seq_qlen": [2, 2, 7, 0], "actual_seq_kvlen": [3, 3, 9, 0]}

    def fn(q, k, v):
        if q.is_cpu:
            return by_sequence(q.split([2, 5]), k.split([3, 6]), v.split([3, 6]), 0.3)
        return fused(q, k, v, "TND", atten_mask=triangle(), sparse_mode=3, **lengths)[0]

    check(fn, *packed(), grad=True)


def test_packed_statistics_and_new_lengths():
    q, k, v = packed()
    tensors = [x.npu() for x in (q, k, v)]
    for cut in (2, 3):
        before = npujax.metrics().compiles
        peak = fused(*tensors, "TND", actual_seq_qlen=[cut, 7], actual_seq_kvlen=[4, 9])[1].cpu()
        pairs = zip(q.transpose(0, 1).split([cut, 7 - cut], 1), k.transpose(0, 1).split([4, 5], 1))
        expected = torch.cat([scores_of(*pair, 0.3).amax(-1).flatten() for pair in pairs])
        assert_close(peak, expected.view(7, 4, 1).expand(7, 4, 8))
    assert npujax.metrics().compiles == before


def test_dropout_follows_its_seed():
    inputs = [x.requires_grad_() for x in qkv()]
    on_npu = [x.detach().npu().requires_grad_() for x in inputs]
    out, *_, seed, offset, count = fused(*on_npu, keep_prob=0.75)
    bits = torch_npu._npu_dropout_gen_mask(out.detach(), [count], 0.25, seed, offset)
    kept = torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=count, bitorder="little")).view(
        2, 4, 5, 7
    )
    assert 0.65 < kept.float().mean() < 0.85
    expected = attention(*inputs, 0.3, kept=kept / 0.75)
    assert_close((out, gradients(out, on_npu)), (expected, gradients(expected, inputs)))
    assert_close(fused(*on_npu, keep_prob=0.75, dropout_mask=bits)[0], expected)
    assert not torch.equal(fused(*on_npu, keep_prob=0.75)[0], out)


def test_ring_attention_from_the_explicit_ops():
    q, k, v = inputs = [x.requires_grad_() for x in qkv()]
    expected, dy = LAYOUTS["SBH"](attention(q, k, v, 0.3)), torch.randn(5, 2, 24)
    wanted = [LAYOUTS["SBH"](g) for g in torch.autograd.grad(expected, inputs, dy)]
    q, k, v = (LAYOUTS["SBH"](x.detach()).npu() for x in inputs)
    pieces = list(zip(k.split(4), v.split(4)))
    out, peak, total = torch_npu.npu_ring_attention_update(
        *(x for kv in pieces for x in fused(q, *kv, "SBH")[:3])
    )
    saved = {"softmax_max": peak, "softmax_sum": total, "attention_in": out, "scale_value": 0.3}
    a, b = (torch_npu.npu_fusion_attention_grad(q, *kv, dy.npu(), 4, "SBH", **saved) for kv in pieces)
    assert_close((out, a[0] + b[0], torch.cat([a[1], b[1]]), torch.cat([a[2], b[2]])), (expected, *wanted))


def test_explicit_gradient_of_packed_sequences_with_dropout():
    inputs, dy = [x.npu().requires_grad_() for x in (*packed(), torch.randn(4))], torch.randn(7, 4, 8).npu()
    options = {
        "actual_seq_qlen": torch.tensor([2, 7]),
        "actual_seq_kvlen": torch.tensor([3, 9]),
        "keep_prob": 0.8,
        "sink": inputs[3],
    }
    out, peak, total, _, seed, offset = torch_npu.npu_fusion_attention_v3(*inputs[:3], 4, "TND", **options)
    saved = {"softmax_max": peak, "softmax_sum": total, "attention_in": out, "seed": seed, "offset": offset}
    dq, dk, dv, dpse, dsink = torch_npu.npu_fusion_attention_grad_v3(
        *inputs[:3], dy, 4, "TND", **options, **saved
    )
    assert seed.is_cpu and offset.is_cpu and dpse is None
    assert_close((dq, dk, dv, dsink), torch.autograd.grad(out, inputs, dy))


def test_compiled_with_changing_lengths():
    torch._dynamo.reset()
    mask = triangle()

    @torch.compile(backend="npujax", fullgraph=True)
    def compiled(q, k, v, keep):
        return fused(q, k, v, atten_mask=mask, sparse_mode=3, keep_prob=keep)[0]

    for n in (3, 5, 6):
        with torch.compiler.set_stance("fail_on_recompile" if n == 6 else "default"):
            inputs = [torch.randn(2, 4, n, 8) for _ in range(3)]
            check(
                lambda *xs, n=n: attention(*xs, 0.3, causal(n, n)) if xs[0].is_cpu else compiled(*xs, 1.0),
                *inputs,
                grad=True,
            )
    inputs = [x.npu() for x in inputs]
    assert not torch.equal(compiled(*inputs, 0.5), compiled(*inputs, 0.5))


def test_block_sparse_attention(ideal):
    mask = torch.tensor([[1, 0], [1, 1], [0, 1]], dtype=torch.int8).expand(1, 2, 3, 2)
    hidden = mask.repeat_interleave(2, 2).repeat_interleave(128, 3)[..., :5, :130] == 0
    options = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD", "scale_value": 0.3}

    def fn(*xs):
        if xs[0].is_cpu:
            return attention(*xs, 0.3, hidden)
        return torch_npu.npu_block_sparse_attention(*xs, mask.npu(), [2, 128], **options)[0]

    check(fn, torch.randn(1, 2, 5, 4), *torch.randn(2, 1, 1, 130, 4), grad=True)


def test_bad_arguments(ideal):
    q, k, v = (x.npu() for x in qkv())
    mask = torch.zeros(5, 7, dtype=torch.bool).npu()
    for options, error, message in [
        ({"layout": "NBSD"}, RuntimeError, "input_layout must be one of"),
        ({"layout": "BSND"}, RuntimeError, "has 5 heads"),
        ({"keep_prob": 0.0}, RuntimeError, "keep_prob"),
        ({"atten_mask": mask, "sparse_mode": 3}, RuntimeError, "2048"),
        ({"atten_mask": mask[:, :5]}, RuntimeError, "does not cover"),
        ({"atten_mask": mask.float()}, RuntimeError, "must be bool"),
        ({"padding_mask": mask}, NotImplementedError, "npu_fusion_attention: .* padding_mask"),
    ]:
        with pytest.raises(error, match=message):
            fused(q, k, v, **options)
    with pytest.raises(RuntimeError, match="at most 7 tokens"):
        fused(*(x.npu() for x in packed()), "TND", actual_seq_qlen=[8], actual_seq_kvlen=[9])[0].cpu()


def test_a_compressed_mask_must_hold_what_it_stands_for():
    inputs = [x.npu() for x in qkv()]
    for sparse_mode, mask, message in [
        (2, ~triangle(), "above its diagonal"),
        (3, triangle().T, "above its diagonal"),
        (6, triangle(), "3072"),
        (6, torch.cat([triangle(), triangle()[:1024]]), "right half"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            fused(*inputs, atten_mask=mask, sparse_mode=sparse_mode, prefix=[4, 6])[0].cpu()


def test_lengths_need_packed_sequences():
    with pytest.raises(NotImplementedError, match="actual_seq_kvlen in BNSD"):
        fused(*(x.npu() for x in qkv()), actual_seq_qlen=[3, 8], actual_seq_kvlen=[7, 14])


def test_block_sparse_attention_rounds_its_scores_unless_asked_not_to(ideal):
    """The two scores are 2048 and 2049, which are one number in fp16."""
    rows = ([[1, 1]], [[2048, 0], [2048, 1]], [[0, 0], [1, 1]])
    inputs = [torch.tensor([[x]]).half().npu() for x in rows]
    mask = torch.ones(1, 1, 1, 1, dtype=torch.int8).npu()

    def attend(inner_precise):
        options = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD", "inner_precise": inner_precise}
        return torch_npu.npu_block_sparse_attention(*inputs, mask, [1, 128], scale_value=1, **options)[0]

    assert_close(attend(0), torch.ones(1, 1, 1, 2).sigmoid().half())
    assert_close(attend(1), torch.full((1, 1, 1, 2), 0.5).half())
    with pytest.raises(RuntimeError, match="inner_precise"):
        attend(2)


@pytest.mark.parametrize("sparse_mode", [7, 8])
def test_a_sequence_that_is_cut_between_cards(sparse_mode):
    """Mode 7 has the first queries of its last sequence, and mode 8 the last queries of its first."""
    q, k, v = packed()
    if sparse_mode == 7:
        masks, after = {2: causal(2, 3), 5: causal(6, 6)[:5]}, -1
    else:
        masks, after = {2: causal(4, 4)[1:3, :3], 5: causal(6, 6)[:5]}, 0
    options = {"actual_seq_qlen": [2, 7, 0], "actual_seq_kvlen": [3, 9, 0], "sparse_mode": sparse_mode}
    result = fused(q.npu(), k.npu(), v.npu(), "TND", atten_mask=triangle(), next_tockens=after, **options)
    expected = by_sequence(
        q.split([2, 5]), k.split([3, 6]), v.split([3, 6]), 0.3, lambda rows, _: masks[rows]
    )
    assert_close(result[0], expected)


@pytest.mark.parametrize(
    ("chip", "op", "is_kept"),
    [
        ("Ascend910B3", torch_npu.npu_fusion_attention, False),
        ("Ascend910B3", torch_npu.npu_fusion_attention_v2, False),
        ("Ascend950", torch_npu.npu_fusion_attention_v2, True),
        ("ideal", torch_npu.npu_fusion_attention, True),
    ],
)
def test_most_cards_replace_the_callers_seed(chip, op, is_kept):
    with npujax.configure(chip=chip):
        results = op(*(x.npu() for x in qkv()), 4, "BNSD", keep_prob=0.5, seed=123, offset=8)
    assert (results[4:6] == (123, 8)) == is_kept


def test_compiled_with_lengths_on_the_cpu():
    def fn(q, ends):
        return torch_npu.npu_fusion_attention_v3(
            q, q, q, 4, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends
        )[0]

    inputs = packed()[0].npu(), torch.tensor([2, 7])
    assert_close(torch.compile(fn, backend="npujax", fullgraph=True)(*inputs), fn(*inputs).cpu())


def test_v3_writes_into_buffers():
    (q, k, v), forward = (x.npu() for x in qkv()), torch_npu.npu_fusion_attention_v3
    expected = forward(q, k, v, 4, "BNSD")
    workspace = torch_npu._npu_fusion_attention_v3_get_max_workspace(q, k, v, 4, "BNSD")
    out = [torch.ones_like(x).npu() for x in expected]
    forward.out(q, k, v, 4, "BNSD", workspace=workspace, out=out)
    assert_close(out, [x.cpu() for x in expected], exact=True)

    backward, args = torch_npu.npu_fusion_attention_grad_v3, (q, k, v, out[0], 4, "BNSD")
    saved = dict(zip(("attention_in", "softmax_max", "softmax_sum"), out))
    grads = torch_npu._npu_fusion_attention_grad_v3_infer_output(q, k, v)
    backward.out(*args, **saved, out=list(grads))
    assert_close(grads[:3], [x.cpu() for x in backward(*args, **saved)[:3]], exact=True)
    with pytest.raises(RuntimeError, match="does not fit a buffer"):
        backward.out(*args, **saved, out=list(grads[::-1]))
