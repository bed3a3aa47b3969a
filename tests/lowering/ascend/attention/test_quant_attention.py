import pytest
import torch
import torch_npu as ops
from attention_formula import scores_of
from small_floats import E4M3, float8

from against_cpu import assert_close
from verdicts import t, verdict

P_SCALE, DS_SCALE = 16.0, 4.0


def quantised(heads, length, block):
    """The values in BSND and their scales, both on the npu, and what they stand for in BNSD."""
    x, scale = float8(1, heads, length, 4), torch.rand(1, heads, -(-length // block), 1) + 0.5
    return x.transpose(1, 2).npu(), scale.npu(), x.float() * scale.repeat_interleave(block, 2)[:, :, :length]


def rounded(x, scale):
    return (x * scale).to(E4M3).float() / scale


def in_bsnd(*xs):
    return [x.transpose(1, 2).bfloat16() for x in xs]


def test_forward(ideal):
    codes, scales, (q, k, v) = zip(quantised(4, 130, 128), quantised(2, 520, 256), quantised(2, 520, 512))
    options = dict(
        zip(("d_scale_q", "d_scale_k", "d_scale_v"), scales), p_scale=torch.tensor([P_SCALE]).npu()
    )
    results = ops.npu_quant_fusion_attention(*codes, 4, "BSND", scale=0.3, **options)
    peak = (scores := scores_of(q, k, 0.3)).amax(-1, True)
    total = (powers := (scores - peak).exp()).sum(-1, True)
    expected = rounded(powers, P_SCALE) @ v.repeat_interleave(2, 1) / total
    assert_close(results[:3], (*in_bsnd(expected), peak, total))
    with pytest.raises(RuntimeError, match="one for each 128 tokens"):
        ops.npu_quant_fusion_attention(*codes, 4, "BSND", **options | {"d_scale_q": scales[0][:, :, :1]})


def test_backward(ideal):
    sizes = (4, 520), (2, 6), (2, 6), (4, 520)
    codes, scales, (q, k, v, dy) = zip(*(quantised(*size, 512) for size in sizes))
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    peak = (scores := scores_of(q, k, 0.3)).amax(-1, True)
    softmax = scores.softmax(-1)
    saved = {
        "softmax_max": peak,
        "softmax_sum": (scores - peak).exp().sum(-1, True),
        "attention_in": (softmax @ v).transpose(1, 2),
        "p_scale": torch.tensor([P_SCALE]),
        "ds_scale": torch.tensor([DS_SCALE]),
    }
    options = {name: x.npu() for name, x in saved.items()}
    results = ops.npu_quant_fusion_attention_backward(*codes, 4, "BSND", *scales, scale_value=0.3, **options)
    ds = rounded(torch._softmax_backward_data(dy @ v.mT, softmax, -1, torch.float32), DS_SCALE) * 0.3
    dk, dv = (x.unflatten(1, (2, 2)).sum(2) for x in (ds.mT @ q, rounded(softmax, P_SCALE).mT @ dy))
    assert_close(results[:3], in_bsnd(ds @ k, dk, dv))


@pytest.mark.parametrize(
    ("chip", "dtype", "kind", "expected"),
    [
        ("Ascend950", torch.uint8, ops.hifloat8, {}),
        ("Ascend950", E4M3, None, {"npu_quant_fusion_attention.query_dtype.missing": "refused"}),
        ("Ascend910B3", torch.uint8, ops.hifloat8, {"npu_quant_fusion_attention.chip": "doubtful"}),
    ],
)
def test_what_a_card_takes(chip, dtype, kind, expected):
    x, scale = t(1, 2, 4, 8, dtype=dtype), t(1, 2, 1, 1, dtype=torch.float32)
    options = dict.fromkeys(("d_scale_q", "d_scale_k", "d_scale_v"), scale) | {"query_dtype": kind}
    assert verdict(lambda: ops.npu_quant_fusion_attention(x, x, x, 2, "BNSD", **options), chip) == expected
