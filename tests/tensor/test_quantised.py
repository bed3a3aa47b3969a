import copy
import pickle

import pytest
import torch

import npujax

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.quantize_per_tensor", "ignore:.*would run this op on the CPU"
)

DTYPES = (torch.qint8, torch.quint8, torch.qint32)


def per_tensor(x, dtype=torch.qint8):
    return torch.quantize_per_tensor(x, 0.03, 5, dtype)


def from_tensors(x, dtype):
    return torch.quantize_per_tensor(x, torch.tensor(0.03).to(x.device), torch.tensor(5).to(x.device), dtype)


def per_channel(x, dtype=torch.qint8):
    scales, zeros = torch.tensor([0.1, 0.02, 3.0]), torch.tensor([0, 7, 100])
    return torch.quantize_per_channel(x, scales.to(x.device), zeros.to(x.device), 1, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantise", [per_tensor, from_tensors, per_channel])
def test_codes_and_values_are_the_cpus(quantise, dtype, mode):
    x = torch.randn(5, 3, 40) * 4
    got, want = quantise(x.npu(), dtype), quantise(x, dtype)
    assert (got.is_npu, got.is_quantized, got.dtype, got.qscheme()) == (True, True, dtype, want.qscheme())
    assert got.int_repr().is_npu and torch.equal(got.int_repr().cpu(), want.int_repr())
    torch.testing.assert_close(got.dequantize().cpu(), want.dequantize())
    assert torch.equal(got.cpu(), want) and torch.equal(copy.deepcopy(got).cpu(), want)


def test_parameters_can_be_read():
    x = torch.ones(2, 3).npu()
    assert (per_tensor(x).q_scale(), per_tensor(x).q_zero_point()) == (0.03, 5)
    q = per_channel(x)
    assert (q.q_per_channel_axis(), q.q_per_channel_zero_points().tolist()) == (1, [0, 7, 100])
    assert q.q_per_channel_scales().is_npu and "per_channel_affine" in repr(q)


def test_values_beyond_the_range_are_clipped():
    x = torch.tensor([-torch.inf, -1e30, 1e30, torch.inf]).npu()
    assert per_tensor(x, torch.qint32).int_repr().tolist() == [-(2**31)] * 2 + [2**31 - 1] * 2


@pytest.mark.parametrize(
    "view", [lambda q: q.view(6, 2), lambda q: q.ravel(), lambda q: q.as_strided((4, 3), (1, 4)).reshape(-1)]
)
def test_views(view):
    x = torch.randn(3, 4)
    assert torch.equal(view(per_tensor(x.npu())).cpu(), view(per_tensor(x)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: per_tensor(x.half()), RuntimeError, "Float"),
        (lambda x: per_channel(x.t()), RuntimeError, "length of scales"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 300, torch.qint8), RuntimeError, "zero_point"),
        (lambda x: per_tensor(x, torch.quint4x2), NotImplementedError, "quint4x2"),
        (lambda x: per_tensor(x).relu(), NotImplementedError, "dequantize"),
        (lambda x: x + per_tensor(x), NotImplementedError, "dequantize"),
        (lambda x: per_channel(x).view(-1), NotImplementedError, "dequantize"),
        (lambda x: pickle.dumps(per_tensor(x)), NotImplementedError, "cpu"),
    ],
)
def test_the_rest_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3).npu())


def test_inference_mode():
    x = torch.randn(3, 4)
    with torch.inference_mode():
        assert torch.equal(per_tensor(x.npu()).flatten().to("cpu"), per_tensor(x).flatten())


def test_compare_raises_no_alarm():
    assert npujax.compare(lambda x: per_tensor(x).dequantize(), torch.randn(3, 4)).passed
