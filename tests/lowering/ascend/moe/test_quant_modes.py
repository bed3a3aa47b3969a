import pytest
import torch
import torch.nn.functional as F
import torch_npu as ops
from small_floats import E4M3, E5M2, bits, float8, mx, powers

import npujax
from against_cpu import assert_close

EXPERTS = torch.tensor([[3, 1], [1, 0], [3, 2]], dtype=torch.int32)
TOKENS = EXPERTS.flatten().argsort(stable=True) // 2


@pytest.fixture(autouse=True)
def on_the_950():
    with npujax.configure(chip="Ascend950"):
        yield


def tokens(width=160):
    return torch.randn(3, width) * torch.tensor([[1], [1e-6], [50]])


def routed(x, quant_mode, scale=None, **options):
    options |= {"scale": None if scale is None else scale.npu(), "quant_mode": quant_mode, "expert_num": 4}
    rows, _, _, scales = ops.npu_moe_init_routing_v2(x.npu(), EXPERTS.npu(), **options)
    return rows.cpu(), scales.cpu()


def peaks(x, size):
    return F.pad(x.abs(), (0, -x.shape[1] % size)).unflatten(1, (-1, size)).amax(2)


def divided(x, scale, size, dtype):
    return (x / scale.repeat_interleave(size, 1)[:, : x.shape[1]]).to(dtype)


@pytest.mark.parametrize(
    ("quant_mode", "dtype", "size", "least"),
    [
        *((2, E5M2, 32, 0), (3, E4M3, 32, 0), (16, E5M2, 32, 1e-4), (17, E4M3, 32, 1e-4)),
        *((4, E5M2, 128, 0), (5, E4M3, 128, 0), (14, E5M2, 128, 1e-4), (15, E4M3, 128, 1e-4)),
    ],
)
def test_scales_that_are_powers_of_two(quant_mode, dtype, size, least):
    x = tokens()
    scale = (peaks(x[TOKENS], size).clamp(min=least) / torch.finfo(dtype).max).log2().ceil().exp2()
    stored = F.pad(scale, (0, 1)).to(torch.float8_e8m0fnu) if size == 32 else scale
    rows, scales = routed(x, quant_mode)
    assert (rows.dtype, scales.dtype) == (dtype, stored.dtype)
    assert_close(bits([rows, scales]), bits([divided(x[TOKENS], scale, size, dtype), stored]), exact=True)


def test_the_peak_of_halves_is_cut_to_bfloat16():
    x = torch.full((3, 32), 449.0)
    assert [routed(each, 3)[1][0, 0].item() for each in (x, x.half())] == [2, 1]


@pytest.mark.parametrize(("quant_mode", "dtype"), [(11, E5M2), (12, E4M3)])
def test_scales_by_block(quant_mode, dtype):
    x = tokens(300)
    scale = peaks(x[TOKENS], 128) / torch.finfo(dtype).max
    expected = divided(x[TOKENS], scale, 128, dtype), F.pad(scale, (0, 1)).view(6, 2, 2)
    assert_close(bits(routed(x, quant_mode)), bits(expected), exact=True)


def test_hifloat8():
    x = tokens()
    by_token = x[TOKENS].abs().amax(1) / 32768
    for quant_mode, scaled in {6: x[TOKENS], 7: x[TOKENS] * 3, 8: x[TOKENS] / by_token[:, None]}.items():
        rows, scales = routed(x, quant_mode, torch.tensor([3.0]) if quant_mode == 7 else None)
        assert_close(rows, ops.npu_dtype_cast(scaled.npu(), ops.hifloat8).cpu())
    assert_close(scales, by_token, exact=True)
    with pytest.raises(RuntimeError, match="needs a scale"):
        routed(x, 7)


def test_four_bits():
    x, smooth = tokens(), torch.rand(1, 160)
    assert_close(routed(x, 9), mx(x[TOKENS], None))
    scale = (x * smooth)[TOKENS].abs().amax(1) / 7
    codes = ((x * smooth)[TOKENS] / scale[:, None]).round().int() & 15
    assert_close(
        routed(x, 13, smooth, x_dtype=ops.int4), ((codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scale)
    )
    with pytest.raises(RuntimeError, match="drop_pad_mode"):
        routed(x, 9, drop_pad_mode=1, expert_capacity=2)


def test_tokens_that_are_already_quantised_keep_their_scales():
    x, scale = float8(3, 100), powers(3, 2, 2)
    assert_close(
        bits(routed(x, -1, scale.view(torch.float8_e8m0fnu))), [each[TOKENS] for each in bits([x, scale])]
    )
    with pytest.raises(RuntimeError, match=r"MX scales of \(3, 4, 2\)"):
        routed(x.view(torch.uint8), -1, scale, x_dtype=ops.float4_e2m1fn_x2)
