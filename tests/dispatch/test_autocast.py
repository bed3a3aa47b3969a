import pytest
import torch
import torch.nn.functional as F
from torch import nn

from against_cpu import assert_close

HALF, FLOAT = torch.float16, torch.float32
CASES = {
    "linear": (lambda f, h: F.linear(f, f), HALF),
    "einsum": (lambda f, h: torch.einsum("ij,jk->ik", f, h), HALF),
    "conv": (lambda f, h: F.conv1d(f[None], f[:, :, None]), HALF),
    "attention": (
        lambda f, h: F.scaled_dot_product_attention(f[None, None], h[None, None], f[None, None]),
        HALF,
    ),
    "lstm cell": (lambda f, h: nn.LSTMCell(4, 4).npu()(f)[0], HALF),
    "gru cell": (lambda f, h: nn.GRUCell(4, 4).npu()(f), HALF),
    "lstm": (lambda f, h: nn.LSTM(4, 4).npu()(h)[0], FLOAT),
    "power": (lambda f, h: 2**h + h**2, FLOAT),
    "layer norm": (lambda f, h: F.layer_norm(h, [4], f[0]), FLOAT),
    "cross entropy": (lambda f, h: F.cross_entropy(h, f.argmax(1)), FLOAT),
    "softmax": (lambda f, h: h.softmax(1), FLOAT),
    "told softmax": (lambda f, h: h.softmax(1, HALF), HALF),
    "told sum": (lambda f, h: h.sum(dtype=HALF), HALF),
    "integer sum": (lambda f, h: h.int().sum(), torch.int64),
    "norm": (lambda f, h: h.norm(), FLOAT),
    "mixed dot": (lambda f, h: f[0].dot(h[0]), FLOAT),
    "half addcmul": (lambda f, h: h.addcmul(h, h), HALF),
    "in place": (lambda f, h: h.exp_(), HALF),
    "rms norm, unlike CUDA": (lambda f, h: F.rms_norm(h, [4]), HALF),
    "upsampling, unlike CUDA": (lambda f, h: F.interpolate(h[None], scale_factor=2), HALF),
    "on the CPU": (lambda f, h: torch.ones(2, 2) @ torch.ones(2, 2), FLOAT),
}


@pytest.mark.parametrize("name", CASES)
def test_result_dtypes(name):
    fn, dtype = CASES[name]
    f = torch.ones(4, 4).npu()
    with torch.autocast("npu"):
        assert fn(f, f.half()).dtype is dtype


def test_binary_cross_entropy_is_refused():
    x = torch.rand(3).npu()
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


@pytest.mark.parametrize(("dtype", "compiled"), [(torch.bfloat16, False), (HALF, True)])
def test_values_and_gradients_are_those_of_explicit_casts(dtype, compiled):
    x, w = torch.randn(4, 8).npu(), torch.randn(8, 8).npu().requires_grad_()

    def implicit(x, w):
        with torch.autocast("npu", dtype):
            return F.linear(x, w).relu().log_softmax(1)[:, 0].sum()

    loss = (torch.compile(implicit, backend="npu", fullgraph=True) if compiled else implicit)(x, w)
    expected = F.linear(x.to(dtype), w.to(dtype)).relu().float().log_softmax(1)[:, 0].sum()
    assert_close((loss, torch.autograd.grad(loss, w)), (expected, torch.autograd.grad(expected, w)))
