import pytest
import torch
import torch_npu
from attention_formula import attention, by_sequence, causal, scores_of, triangle
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from against_cpu import assert_close

pytestmark = pytest.mark.usefixtures("ideal")  # No card takes fp32, or heads and blocks this small.

TABLE = torch.tensor([[3, 1, -1], [0, 4, 2]], dtype=torch.int32)
LENGTHS = [6, 9]
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
infer = torch_npu.npu_fused_infer_attention_score
prefix_v2 = torch_npu.atb._npu_flash_attention_prefix_v2


def on_npu(op, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.npu, (args, kwargs))
    return op(*args, **kwargs)


def qkv(queries=5):
    return torch.randn(2, 4, queries, 8), *torch.randn(2, 2, 2, 7, 8)


def caches():
    """Two of [block, token, head, feature], with NaN in what no sequence uses."""
    both = torch.randn(2, 5, 4, 2, 16)
    both[:, 1, 2:] = torch.nan
    return both.unbind()


def sequences(cache):
    return [cache[blocks.long()].flatten(0, 1)[:length] for blocks, length in zip(TABLE, LENGTHS)]


def test_prefill_with_lengths_and_a_change_of_layout(mode):
    q, k, v = qkv()
    lengths = {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": [4, 7]}
    options = {
        "atten_mask": triangle(),
        "sparse_mode": 3,
        "input_layout": "BNSD_BSND",
        "softmax_lse_flag": True,
    }
    out, lse = on_npu(infer, q, k, v, scale=0.3, **HEADS, **lengths, **options)
    short = attention(q[0, :, :3], k[0, :, :4], v[0, :, :4], 0.3, causal(3, 4))
    expected = torch.stack([F.pad(short, (0, 0, 0, 2)), attention(q[1], k[1], v[1], 0.3, causal(5, 7))])
    assert_close(out, expected.transpose(1, 2))
    assert_close(lse[1], scores_of(q[1], k[1], 0.3).masked_fill(causal(5, 7), -torch.inf).logsumexp(-1, True))


def test_prompt_attention_is_causal_once_it_has_a_mask():
    q, k, v = qkv()
    mask, pse = torch.rand(2, 5, 7) < 0.2, torch.randn(1, 4, 5, 7)
    options = {"scale_value": 0.3, "input_layout": "BNSD", **HEADS}
    assert_close(on_npu(torch_npu.npu_prompt_flash_attention, q, k, v, **options), attention(q, k, v, 0.3))
    result = on_npu(torch_npu.npu_prompt_flash_attention, q, k, v, atten_mask=mask, pse_shift=pse, **options)
    assert_close(result, attention(q, k, v, 0.3, mask[:, None] | torch.ones(5, 7).triu(1).bool(), pse))


def test_incremental_attention_on_int8_keys_with_an_int8_result():
    q, mask = qkv(1)[0], torch.rand(2, 7) < 0.3
    kv = torch.randint(-9, 9, (2, 2, 2, 7, 8), dtype=torch.int8)
    scale, offset = torch.rand(2, 2, 1, 8), torch.randn(2, 2, 1, 8)
    options = {
        "antiquant_scale": scale,
        "antiquant_offset": offset,
        "atten_mask": mask,
        "input_layout": "BNSD",
        **HEADS,
    }
    expected = attention(q, *((kv + offset[:, None]) * scale[:, None]), 1, mask[:, None, None])
    assert_close(on_npu(torch_npu.npu_incre_flash_attention, q, *kv, **options), expected)
    result = on_npu(torch_npu.npu_incre_flash_attention, q, *kv, quant_scale2=torch.tensor([30.0]), **options)
    assert_close(result, (expected * 30).round().clamp(-128, 127).to(torch.int8))


def test_shared_prefix():
    (q, k, v), prefix = qkv(), torch.randn(2, 1, 2, 3, 8)
    options = {
        "key_shared_prefix": prefix[0],
        "value_shared_prefix": prefix[1],
        "actual_shared_prefix_len": [2],
    }
    result = on_npu(
        infer, q, k, v, input_layout="BNSD", atten_mask=triangle(), sparse_mode=3, **HEADS, **options
    )
    k, v = (torch.cat([p[:, :, :2].expand(2, 2, 2, 8), x], 2) for p, x in zip(prefix, (k, v)))
    assert_close(result[0], attention(q, k, v, 1, causal(5, 9)))


@pytest.mark.parametrize(
    "arrange",
    [lambda c: c.flatten(2), lambda c: c.transpose(1, 2), lambda c: c.unflatten(3, (2, 8)).movedim(1, 3)],
    ids=["hidden", "heads first", "nz"],
)
def test_paged_packed_prefill_into_out(arrange):
    q, (k, v) = torch.randn(5, 4, 16), caches()
    options = {
        "actual_seq_lengths": [1, 5],
        "actual_seq_lengths_kv": LENGTHS,
        "block_table": TABLE,
        "block_size": 4,
    }
    options |= {"input_layout": "TND", "atten_mask": triangle(), "sparse_mode": 3, **HEADS}
    args, out = (q, arrange(k), arrange(v)), [torch.empty_like(q).npu(), torch.empty(1).npu()]
    workspace = on_npu(torch_npu._npu_fused_infer_attention_score_get_max_workspace, *args, **options)
    assert on_npu(infer.out, *args, workspace=workspace, out=out, **options)[0] is out[0]
    assert_close(out[0], by_sequence(q.split([1, 4]), sequences(k), sequences(v), 1))


def test_v2_with_rope_and_merging():
    (q, k, v), (q_rope, k_rope, _) = qkv(), qkv()
    options = {
        "num_query_heads": 4,
        "num_key_value_heads": 2,
        "input_layout": "BNSD",
        "return_softmax_lse": True,
    }
    outs, lses = zip(
        *(
            on_npu(
                torch_npu.npu_fused_infer_attention_score_v2,
                q,
                k,
                v,
                query_rope=q_rope,
                key_rope=rope,
                softmax_scale=0.3,
                **options,
            )
            for k, v, rope in zip(*(x.split(4, 2) for x in (k, v, k_rope)))
        )
    )
    merged = torch_npu.npu_attention_update([x.flatten() for x in lses], [x.view(-1, 8) for x in outs], 0)[0]
    assert_close(
        merged.view(q.shape), attention(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), v, 0.3)
    )


def test_what_is_not_implemented_is_named():
    with pytest.raises(NotImplementedError, match="key_rope_antiquant_scale"):
        on_npu(infer, *qkv(), key_rope_antiquant_scale=torch.ones(1), input_layout="BNSD", **HEADS)


@pytest.mark.parametrize("is_causal", [False, True])
def test_left_padding(is_causal):
    (q, k, v), mask, pse = qkv(), torch.rand(2, 5, 7) < 0.3, torch.randn(1, 4, 5, 7)
    options = (
        {"atten_mask": triangle(), "sparse_mode": 3} if is_causal else {"atten_mask": mask, "next_tokens": 0}
    )
    options |= {
        "actual_seq_lengths": [2, 4],
        "actual_seq_lengths_kv": [3, 5],
        "input_layout": "BNSD",
        **HEADS,
    }
    paddings = {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([2])}
    expected = torch.zeros_like(q)
    for b, (rows, keys) in enumerate([(slice(2, 4), slice(2, 5)), (slice(0, 4), slice(0, 5))]):
        hidden = mask[b, rows, keys]
        hidden = causal(*hidden.shape) if is_causal else hidden
        parts = q[b, :, rows], k[b, :, keys], v[b, :, keys]
        expected[b, :, rows] = attention(*parts, 1, hidden, pse[0, :, rows, keys])
    assert_close(on_npu(infer, q, k, v, pse_shift=pse, **options, **paddings)[0], expected)
    with pytest.raises(RuntimeError, match="exceed 7 tokens"):
        on_npu(infer, q, k, v, **options, kv_padding_size=torch.tensor([3]))[0].cpu()


def test_decoding_gives_zeros_where_left_padding_overruns():
    q, k, v = qkv(1)
    options = {"actual_seq_lengths": [3, 6], "kv_padding_size": torch.tensor([2]), "input_layout": "BNSD"}
    result = on_npu(torch_npu.npu_incre_flash_attention, q, k, v, **options, **HEADS)
    assert_close(result, torch.stack([attention(q[0], k[0, :, 2:5], v[0, :, 2:5], 1), q[1] * 0]))


def test_a_query_in_int8():
    q, k, v = ((x * 20).round().char() for x in qkv())
    scales = {"deq_scale1": 0.002, "quant_scale1": 127.0, "deq_scale2": 0.001}
    options = {name: torch.tensor([x]) for name, x in scales.items()} | {"input_layout": "BNSD", **HEADS}
    scores = scores_of(q.float(), k.float(), 0.002)
    powers = (scores - scores.amax(-1, True)).exp()
    expected = (powers * 127).round() @ v.float().repeat_interleave(2, 1) * 0.001 / powers.sum(-1, True)
    assert_close(on_npu(torch_npu.npu_prompt_flash_attention, q, k, v, **options), expected.half())
    with pytest.raises(RuntimeError, match="needs quant_scale1"):
        on_npu(torch_npu.npu_prompt_flash_attention, q, k, v, **options | {"quant_scale1": None})


@pytest.mark.parametrize("quant_mode", [4, 5])
def test_scales_in_pages(quant_mode):
    q, cache = torch.randn(2, 4, 1, 16), torch.randint(-9, 9, (5, 4, 2, 16), dtype=torch.int8)
    scale = torch.rand(5, 4, 1 if quant_mode == 4 else 2) / 4
    paged = scale[..., 0] if quant_mode == 4 else scale.mT
    options = {
        "block_table": TABLE,
        "block_size": 4,
        "actual_seq_lengths_kv": LENGTHS,
        "input_layout": "BNSD",
    }
    for part in ("key", "value"):
        options |= {f"{part}_antiquant_scale": paged, f"{part}_antiquant_mode": quant_mode}
    result = on_npu(infer, q, cache.flatten(2), cache.flatten(2), **options, **HEADS)[0]
    keys = sequences(cache * scale[..., None])
    assert_close(result[:, :, 0], by_sequence(q.transpose(1, 2), keys, keys, 1))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_a_tree_mask_covers_the_last_keys(layout):
    (q, k, v), trees = (x.transpose(1, 2) for x in qkv(3)), torch.rand(2, 3, 3) < 0.5
    expected = attention(*(x.transpose(1, 2) for x in (q, k, v)), 1, F.pad(trees, (4, 0))[:, None])
    options = {"sparse_mode": 9, "input_layout": layout, **HEADS}
    if layout == "TND":
        q, k, v, trees = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), trees.flatten()
        options |= {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [7, 14]}
    result = on_npu(infer, q, k, v, atten_mask=trees, **options)[0]
    assert_close(result, expected.transpose(1, 2).reshape(q.shape))


def test_a_result_in_float8():
    (q, k, v), kind = qkv(), torch.float8_e5m2
    options = {"quant_scale_out": torch.tensor([3.0]), "out_dtype": kind, "input_layout": "BNSD"}
    options |= {"num_query_heads": 4, "num_key_value_heads": 2}
    result = on_npu(torch_npu.npu_fused_infer_attention_score_v2, q, k, v, **options)[0]
    assert_close(result.cpu().float(), (attention(q, k, v, 1) * 3).to(kind).float())
    buffer = on_npu(torch_npu._npu_fused_infer_attention_score_v2_infer_output, q, v, **options)[0]
    assert buffer.dtype == result.dtype == kind


def test_atb_paged_attention():
    q, (k, v), lengths = torch.randn(5, 4, 16), caches(), torch.tensor(LENGTHS)
    cached, out = (k.npu(), v.npu()), torch.empty(2, 4, 16).npu()
    torch_npu._npu_paged_attention(q[:2].npu(), *cached, 2, 4, 0.3, TABLE.npu(), lengths, out)
    assert_close(out, by_sequence(q[:2].split(1), sequences(k), sequences(v), 0.3))
    with pytest.raises(IndexError, match="index -1 is out of bounds"):
        torch_npu._npu_paged_attention(q[:2].npu(), *cached, 2, 4, 0.3, TABLE.npu(), lengths + 3, out)
        out.cpu()

    expected, counts = by_sequence(q.split([2, 3]), sequences(k), sequences(v), 0.3), torch.tensor([2, 3])
    mask = torch.cat([F.pad(causal(2, 6), (0, 3)), causal(3, 9)]).npu() * -1e4
    first, second = torch.empty(2, 5, 4, 16).npu()
    torch_npu._npu_paged_attention_splitfuse(
        q.npu(), *cached, TABLE.npu(), lengths, mask, counts, 2, 4, 0.3, first
    )
    torch_npu._npu_flash_attention_qlens(
        q.npu(), *cached, TABLE.npu(), compressed().npu(), counts, lengths, 2, 4, 0.3, second
    )
    assert_close((first, second), (expected, expected))


@pytest.mark.parametrize(("dtype", "hide"), [(torch.float16, -1e4), (torch.bfloat16, 1.0)])
def test_atb_flash_attention(dtype, hide):
    inputs = torch.randn(3, 7, 2, 8).to(dtype)
    mask, out = (causal(4, 4) * hide).to(dtype).npu(), torch.empty(7, 2, 8, dtype=dtype).npu()
    torch_npu._npu_flash_attention(*inputs.npu(), mask, torch.tensor([3, 4]), 0.3, 2, 2, out)
    assert_close(out, by_sequence(*(x.split([3, 4]) for x in inputs.float()), 0.3).to(dtype))


def test_cache_writes():
    tokens, slots = torch.randn(3, 2, 16), torch.tensor([9, -1, 2], dtype=torch.int32)
    expected = torch.zeros(20, 2, 16)
    expected[[9, 2]] = tokens[[0, 2]]
    for op in (torch_npu._npu_reshape_and_cache, torch_npu.npu_scatter_pa_kv_cache):
        plain, nz = torch.zeros(5, 4, 2, 16).npu(), torch.zeros(5, 4, 4, 8).npu()
        on_npu(op, tokens, tokens, plain, nz, slots)
        assert_close(
            (plain.view(20, 2, 16), nz.transpose(1, 2).reshape(20, 2, 16)), (expected, expected), exact=True
        )
    with pytest.raises(IndexError, match="slot 20"):
        on_npu(torch_npu._npu_reshape_and_cache_siso, tokens + 1, plain, slots + 11)
        torch.npu.synchronize()
    assert_close(plain.view(20, 2, 16), expected, exact=True)


def test_cache_reads():
    (k, v), lengths = caches(), torch.tensor(LENGTHS)
    expected = [torch.cat(sequences(cache)) for cache in (k, v)]
    assert_close(on_npu(torch_npu.atb.npu_paged_cache_load, k, v, TABLE, lengths), expected, exact=True)
    into = torch.ones(2, 16, 2, 16).npu()
    on_npu(
        torch_npu.npu_gather_pa_kv_cache,
        k,
        v,
        TABLE,
        torch.tensor([0, 6, 15]),
        *into,
        is_seq_lens_cumsum=True,
    )
    assert_close(into, F.pad(torch.stack(expected), (0, 0, 0, 0, 0, 1), value=1), exact=True)


@pytest.mark.parametrize("cache_mode", ["Norm", "PA", "PA_NZ", "PA_BLK_BNSD"])
def test_latent_cache(cache_mode):
    kv, gamma, (cos, sin) = torch.randn(2, 1, 3, 48), torch.randn(32), torch.randn(2, 2, 1, 3, 16)
    even, odd = kv[..., 32::2], kv[..., 33::2]
    results = (
        torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin,
        F.rms_norm(kv[..., :32], (32,), gamma, 1e-5),
    )
    index = {"Norm": [[0, 1, 2]] * 2, "PA_BLK_BNSD": [0, 4]}.get(cache_mode, [0, 1, 2, 4, 5, 6])
    targets = [torch.zeros(2, *((1, 4) if cache_mode == "Norm" else (4, 1)), n).npu() for n in (16, 32)]
    returned = on_npu(
        torch_npu.npu_kv_rmsnorm_rope_cache,
        kv,
        gamma,
        cos,
        sin,
        torch.tensor(index),
        *targets,
        cache_mode=cache_mode,
        is_output_kv=True,
    )
    assert returned[0] is targets[0]
    assert_close(returned[2:], results)
    for target, result in zip(targets, results):
        stored = target.view(2, -1, 4, 16).transpose(1, 2) if "NZ" in cache_mode else target
        assert_close(stored.reshape(2, 1, 4, -1), F.pad(result, (0, 0, 0, 1)))


def compressed(size=128):
    return causal(size, size) * -1e4


def prefill(op, mask, **options):
    """The result for two and three new queries, then those queries and their keys and values."""
    q, (k, v), out = torch.randn(5, 4, 16), caches(), torch.empty(5, 4, 16).npu()
    lengths = {"seq_len": torch.tensor([2, 3]), "context_lens": torch.tensor(LENGTHS)}
    if op is prefix_v2:
        lengths = {name: x.tolist() for name, x in lengths.items()}
    heads = {"num_kv_heads": 2, "num_heads": 4, "scale_value": 0.3}
    on_npu(op, q, k, v, TABLE, mask=mask, **lengths, **heads, **options, out=out)
    return out.cpu(), (q.split([2, 3]), sequences(k), sequences(v))


@pytest.mark.parametrize(
    "op", [torch_npu._npu_flash_attention_qlens, torch_npu._npu_paged_attention_splitfuse_v2, prefix_v2]
)
def test_atb_prefill_takes_only_a_causal_mask(op):
    result, inputs = prefill(op, compressed())
    assert_close(result, by_sequence(*inputs, 0.3))
    for mask, message in [
        (compressed().T, "diagonal"),
        (compressed() * 0, "diagonal"),
        (compressed()[:5], "square"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            prefill(op, mask)


@pytest.mark.parametrize(("mask_type", "power"), [(4, 1), (5, 0.5)])
def test_atb_prefill_with_alibi(mask_type, power):
    table = (torch.arange(256.0)[:, None] - torch.arange(256)).clamp(min=0) ** power
    options = {"mask_type": mask_type, "slopes": -torch.rand(4)}
    mask = table.masked_fill(causal(256, 256), torch.inf).bfloat16()
    result, inputs = prefill(prefix_v2, mask, **options)
    q, k, v = (x[1].transpose(0, 1) for x in inputs)
    expected = attention(q, k, v, 0.3, causal(3, 9), options["slopes"][:, None, None] * table[6:9, :9])
    assert_close(result[2:], expected.transpose(0, 1))
    for wrong, message in [(mask * 2, "distances"), (mask[:128, :128], "256")]:
        with pytest.raises(RuntimeError, match=message):
            prefill(prefix_v2, wrong, **options)


def test_atb_kernel_and_mask_types():
    with pytest.raises(RuntimeError, match="mask_type must be 5"):
        prefill(torch_npu._npu_paged_attention_splitfuse_v2, compressed(), mask_type=3)
    with pytest.raises(NotImplementedError, match="kernel_type"):
        prefill(prefix_v2, compressed(), kernel_type=0)
    inputs, out = torch.randn(3, 4, 2, 8), torch.empty(4, 2, 8).npu()
    args = (torch_npu._npu_flash_attention_unpad_v2, *inputs, torch.tensor([4]), 0.3, 2, 2)
    on_npu(*args, kernel_type=2, out=out)
    assert_close(out, by_sequence(*inputs[:, None], 0.3, None))
    with pytest.raises(RuntimeError, match="kernel_type must be one of 0, 2"):
        on_npu(*args, kernel_type=1, out=out)


@pytest.mark.parametrize(("code", "dtype", "other"), [(1, torch.half, 27), (27, torch.bfloat16, 1)])
def test_atb_int8_attention_gives_the_dtype_that_is_asked_for(code, dtype, other):
    q, (k, v) = torch.randint(-3, 3, (2, 4, 16)).char(), torch.randint(-3, 3, (2, 5, 4, 2, 16)).char()
    descale, out = torch.full((4,), 0.5), torch.empty(2, 4, 16, dtype=dtype).npu()
    args = (torch_npu._npu_paged_attention_quant, q, k, v, 2, 4, 0.3, TABLE, torch.tensor(LENGTHS), 3)
    on_npu(*args, code, descale, descale, out)
    assert_close(out, by_sequence((q / 2).split(1), sequences(k.float()), sequences(v / 2), 0.3).to(dtype))
    for wrong in (other, 0):
        with pytest.raises(RuntimeError, match="outdata_type"):
            on_npu(*args, wrong, descale, descale, out)


def test_prompt_attention_has_two_ways_into_high_precision():
    """The two scores are 2048 and 2049, which are one number in fp16."""
    rows = ([[1, 1]] * 2, [[2048, 0], [2048, 1]], [[0, 0], [1, 1]])
    args = (torch_npu.npu_prompt_flash_attention, *(torch.tensor([x]).half() for x in rows))
    assert_close(on_npu(*args), torch.full((1, 2, 2), 0.5).half())
    for options in ({"sparse_mode": 10}, {"pse_shift": torch.zeros(1, 1, 2, 2).half()}):
        assert_close(on_npu(*args, **options), torch.ones(1, 2, 2).sigmoid().half())


def test_keys_and_values_in_int4():
    q, kv, scale = qkv(1)[0], torch.randint(-8, 8, (2, 2, 2, 7, 8)), torch.rand(1, 2, 1, 8)
    packed = ((kv & 15) << torch.arange(0, 32, 4)).sum(-1, keepdim=True).int()
    options = {"key_antiquant_scale": scale, "value_antiquant_scale": scale, "input_layout": "BNSD", **HEADS}
    assert_close(on_npu(infer, q, *packed, **options)[0], attention(q, *(kv * scale), 1))


def test_a_write_to_an_nz_cache_whose_heads_are_apart():
    tokens, (keys, values) = torch.randn(4, 2, 16), torch.zeros(2, 1, 2, 2, 4, 8).npu()
    on_npu(torch_npu.npu_scatter_pa_kv_cache, tokens, tokens, keys, values, torch.arange(4))
    assert_close(keys[0].movedim(2, 0).flatten(2), tokens, exact=True)


def test_atb_caches_and_masks_in_nz_order():
    def nz(x):
        return x.unflatten(-1, (-1, 16)).transpose(1, 2)

    q, (k, v), out = torch.randn(5, 4, 16), caches(), torch.empty(5, 4, 16).npu()
    mask = torch.cat([F.pad(causal(2, 6), (0, 26)), F.pad(causal(3, 9), (0, 23))]) * -1e4
    lengths, counts = torch.tensor(LENGTHS), torch.tensor([2, 3])
    args = (q, nz(k.flatten(2)), nz(v.flatten(2)), TABLE, lengths, nz(mask[None]), counts, 2, 4, 0.3, out)
    on_npu(torch_npu._npu_paged_attention_splitfuse, *args)
    assert_close(out, by_sequence(q.split([2, 3]), sequences(k), sequences(v), 0.3))
    on_npu(torch_npu._npu_flash_attention, q, q, q, nz(compressed(32)[None]), counts, 0.3, 4, 4, out)
    assert_close(out, by_sequence(*[q.split([2, 3])] * 3, 0.3))
