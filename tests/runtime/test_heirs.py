import pytest
import torch

from against_cpu import assert_close
from npujax.runtime import xla


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}, {"fused": True}], ids=str)
def test_an_optimizer_step_copies_no_weight_aside(monkeypatch, options):
    monkeypatch.setenv("NPUJAX_CACHE", "off")
    built, needed = [], xla.bytes_needed
    monkeypatch.setattr(
        xla, "bytes_needed", lambda executable: built.append(executable) or needed(executable)
    )
    start = torch.randn(3, 130, 131)

    def train(device):
        weights = [x.to(device, copy=True).requires_grad_() for x in start]
        optimizer = torch.optim.AdamW(weights, **options)
        for _ in range(2):
            for weight, grad in zip(weights, start.flip(0)):
                weight.grad = grad.to(device)
            optimizer.step()
        return weights

    assert_close(train("npu"), train("cpu"))
    use = built[-1].memory_analysis()
    assert use.alias_size_in_bytes >= 3 * start.nbytes and use.temp_size_in_bytes < start[0].nbytes
