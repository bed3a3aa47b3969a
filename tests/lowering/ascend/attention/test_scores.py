import pytest
import torch
import torch_npu as ops
from formula import against


def test_windowed_softmax():
    against(
        lambda x, mask, bias: ops.npu_masked_softmax_with_rel_pos_bias(x, mask, bias, 0.5),
        lambda x, mask, bias: (x / 2 + mask.repeat(3, 1, 1)[:, None] + bias).softmax(-1),
        *(torch.randn(6, 3, 4, 4), torch.randn(2, 4, 4), torch.randn(3, 4, 4)),
    )


def test_softmax_and_its_gradient_in_place():
    against(
        lambda x, grad, values: ops.npu_attn_softmax_backward_(ops.npu_attn_softmax_(x), grad, values),
        lambda x, grad, values: torch.autograd.grad(x.requires_grad_().softmax(-1) @ values, x, grad),
        *(torch.randn(2, 3, 5), torch.randn(2, 3, 4), torch.randn(2, 5, 4)),
    )


def test_windowed_softmax_has_one_precision_mode():
    x = torch.randn(2, 3, 4, 4).npu()
    with pytest.raises(NotImplementedError, match="inner_precision_mode"):
        ops.npu_masked_softmax_with_rel_pos_bias(x, None, x[0], 1.0, 1)
