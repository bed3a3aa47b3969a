"""Attention on a split sequence against the CPU's on the whole of it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._attention import _cp_options, context_parallel_unshard
from torch.nn import functional
from torch_npu.distributed.tensor.experimental import context_parallel


def check(mesh, balanced, causal):
    torch.manual_seed(0)
    whole = [torch.randn(2, heads, 12, 8, requires_grad=True) for heads in (4, 2, 2, 4)]
    options = {"is_causal": causal, "scale": 0.5, "enable_gqa": True}
    expected = functional.scaled_dot_product_attention(*whole[:3], **options)
    gradients = torch.autograd.grad(expected, whole[:3], whole[3])
    buffers = [x.detach().npu() for x in whole]
    _cp_options.enable_load_balance = balanced
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        inputs = [x.clone().requires_grad_() for x in buffers[:3]]
        result = functional.scaled_dot_product_attention(*inputs, **options)
        assert result.shape[2] == 12 // mesh.size()
        parts = [result, *torch.autograd.grad(result, inputs, buffers[3])]
        with pytest.raises(NotImplementedError, match="attn_mask"):
            functional.scaled_dot_product_attention(*inputs, result > 0)
        if balanced:
            with pytest.raises(RuntimeError, match="has to be causal"):
                functional.scaled_dot_product_attention(*inputs)
    got = [x.cpu() for x in (*context_parallel_unshard(mesh, parts, [2] * 4), *buffers)]
    torch.testing.assert_close(got, [expected, *gradients, *whole])


def check_all(ranks):
    mesh, usual = init_device_mesh("npu", (ranks,)), functional.scaled_dot_product_attention
    try:
        for balanced, causal in ((False, False), (False, True), (True, True)):
            check(mesh, balanced, causal)
        assert functional.scaled_dot_product_attention is usual
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    check_all(2)
