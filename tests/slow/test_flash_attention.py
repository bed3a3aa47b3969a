"""`npu_fusion_attention` as libraries use it."""

import copy

import pytest
import torch
import transformers

from against_cpu import assert_close
from processes import run


@pytest.mark.parametrize("padded", [False, True])
def test_llama_on_the_npu_flash_attention_path(padded):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
    build = transformers.AutoModelForCausalLM.from_config
    eager = build(copy.deepcopy(config), attn_implementation="eager")
    flash = build(copy.deepcopy(config), attn_implementation="flash_attention_2", dtype=torch.float16).float()
    flash.load_state_dict(eager.state_dict())
    tokens, mask = torch.randint(50, (2, 9)), torch.ones(2, 9, dtype=torch.int64)
    mask[0, :3] = not padded

    def step(model, device):
        logits = model.to(device)(tokens.to(device), attention_mask=mask.to(device)).logits
        logits = logits * mask.to(device)[..., None]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    calls = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.npu.npu_fusion_attention:
                calls.append((kwargs or {}).get("input_layout") or args[4])
            return func(*args, **(kwargs or {}))

    with Watch():
        results = step(flash, "npu")
    assert calls == ["TND" if padded else "BSND"] * 2
    assert_close(results, step(eager, "cpu"))


def test_long_sequences_stay_under_two_gigabytes():
    code = """
        import pathlib, torch, torch_npu
        q, k, v = (torch.randn(1, 8192, 8, 64).half().npu().requires_grad_() for _ in range(3))
        mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
        out = torch_npu.npu_fusion_attention(q, k, v, 8, "BSND", atten_mask=mask, sparse_mode=3)[0]
        out.sum().backward()
        # Each query's weights add up to one.
        torch.testing.assert_close(v.grad.cpu().float().mean(1), torch.ones(1, 8, 64), rtol=1e-3, atol=0)
        # This process's own peak: ru_maxrss starts from the parent's.
        print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    """
    peak = int(run(code)) * 1024
    print(f"peak memory: {peak / 1e9:.2f} GB")
    assert peak < 2e9
