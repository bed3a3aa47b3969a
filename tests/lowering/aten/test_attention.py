import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

from against_cpu import assert_close, check
from npujax.lowering.aten import attention as lowering

BLIND_ROW = torch.ones(5, 6, dtype=torch.bool).tril(-1)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def operands(heads=4, length=5):
    return torch.randn(2, 4, length, 8), torch.randn(2, heads, 6, 8), torch.randn(2, heads, 6, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": BLIND_ROW},
        {"attn_mask": torch.linspace(-1, 1, 6)[None]},
    ],
)
def test_masks(options):
    check(attention, *operands(), grad=True, **options)


def test_grouped_queries():
    check(attention, *operands(heads=2), enable_gqa=True, grad=True)


def test_long_sequences_go_in_blocks(monkeypatch):
    monkeypatch.setattr(lowering, "MAX_SCORES", 2 * 4 * 6 * 3)
    check(attention, *operands(length=7), torch.randn(7, 6), grad=True)
    check(attention, *operands(length=7), is_causal=True)


def test_half_rounds_once():
    halves = [x.half() for x in operands()]
    expected = attention(*(x.float() for x in halves)).half()
    assert (attention(*(x.npu() for x in halves)).cpu() != expected).float().mean() < 0.02


def test_dropout_is_the_same_forward_and_backward():
    query, value = torch.zeros(1, 32, 4).npu(), torch.eye(32)[None].npu().requires_grad_()
    weights = attention(query, query, value, dropout_p=0.5)
    assert_close(weights.detach().cpu().unique(), torch.tensor([0, 1 / 16]))
    assert_close(torch.autograd.grad(weights.sum(), value)[0][..., 0], weights.sum(1))


def test_second_derivative():
    def fn(x):
        # The CPU's fused kernel has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if x.is_cpu else contextlib.nullcontext():
            return torch.autograd.grad(attention(x, x, x, is_causal=True).sum(), x, create_graph=True)

    check(fn, torch.randn(2, 3, 4), grad=True)


def test_function_transforms():
    check(torch.func.grad(lambda x: attention(x, x, x).sum()), torch.randn(2, 3, 4))


def test_it_traces_as_two_ops():
    def step(x):
        return torch.autograd.grad(attention(x, x, x, dropout_p=0.1).sum(), x)

    graph = make_fx(step, tracing_mode="fake")(torch.randn(1, 2, 3, 4).npu().requires_grad_())
    assert graph.code.count("torch.ops.npujax.attention") == 2


def test_inference_mode():
    with torch.inference_mode():
        check(attention, *operands())


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_encoder_in_eval_mode(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    model, x = (
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval(),
        torch.randn(2, 5, 8),
    )
    actual = copy.deepcopy(model).npu()(x.npu(), src_key_padding_mask=PADDING.npu()).cpu()
    assert_close(actual[~PADDING], model(x, src_key_padding_mask=PADDING)[~PADDING])


@torch.no_grad()
def test_multi_head_attention_in_eval_mode():
    model = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def fn(x, padding, mask):
        return copy.deepcopy(model).to(x.device)(x, x, x, padding, attn_mask=mask)

    check(fn, torch.randn(2, 5, 8), PADDING, torch.ones(5, 5, dtype=torch.bool).triu(1))


def test_split_qkv():
    check(torch._transform_bias_rescale_qkv, torch.randn(2, 3, 24), torch.randn(24), 2)
