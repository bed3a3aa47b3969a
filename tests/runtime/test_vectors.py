import pytest
import torch
import torch.nn.functional as F

from npujax.runtime import programs, xla
from npujax.runtime.recorder import recorder

PRODUCTS = {
    "linear": lambda x, w: F.linear(x[None, None], w),
    "mv": lambda x, w: torch.mv(w, x),
    "bmm": lambda x, w: torch.bmm(x[None, None], w.T[None]),
    "linear and a long sum": lambda x, w: F.linear(x, w) + w.view(32, 32, 4, 64).mean(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_vector_is_not_computed_again_for_each_row(name, dtype):
    torch.manual_seed(0)
    x, y, w = (torch.randint(-3, 4, shape).to(dtype) for shape in ((64,), (64,), (4096, 64)))
    w[2048:] = -w[:2048]
    on_npu = [tensor.npu() for tensor in (x, y, w)]
    with recorder.lock:
        recorder.flush()
        with recorder.observing() as runs:
            result = PRODUCTS[name](torch.maximum(*on_npu[:2]), on_npu[2])
    assert torch.equal(result.cpu(), PRODUCTS[name](torch.maximum(x, y), w))
    (run,) = runs
    text = programs.uncut(run.graph, (), xla.device()).executable.as_text()
    kernels = [kernel for kernel in text.split("\n\n") if " dot(" in kernel]
    assert kernels and not any(" maximum(" in kernel for kernel in kernels)
