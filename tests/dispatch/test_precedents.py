import pytest
import torch
from torch.nn import functional as F

from against_cpu import check
from npujax.runtime import cache


def step(x, keys):
    keys = torch.cat([keys, x], 1)
    positions = torch.arange(keys.shape[1], device=x.device)
    bias = F.embedding(positions % 2, x[:, 0]).sum(-1) + torch.full_like(positions, 2)
    return F.scaled_dot_product_attention(x, keys, keys, bias[None])


def test_a_new_length_is_planned_without_tracing(monkeypatch):
    check(step, torch.randn(2, 1, 3), torch.randn(2, 5, 3))
    traced, remembered = [], cache.remembered
    monkeypatch.setattr(cache, "remembered", lambda *args: traced.append(args[-1].name) or remembered(*args))
    check(step, torch.randn(2, 1, 3), torch.randn(2, 8, 3))
    assert traced == []


def test_lengths_that_clash_still_raise_at_the_call():
    def attend(keys, values):
        tensors = (torch.ones(2, n, 3).npu() for n in (2, keys, values))
        return torch.ops.npujax.attention(*tensors, None, None, 0.0, False, None)

    attend(5, 5)
    with pytest.raises(RuntimeError, match="attention"):
        attend(6, 7)
