"""The one way that tests compare the npu with the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCE = {
    torch.float64: {"rtol": 1e-7, "atol": 1e-7},
    torch.complex128: {"rtol": 1e-7, "atol": 1e-7},
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.complex64: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 2e-3, "atol": 2e-3},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2},
}
EXACT = {"rtol": 0, "atol": 0}


def to_cpu(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), tree)


def assert_close(actual, expected, *, exact=False):
    """Same structure, shapes and dtypes, and values within the table's tolerance. NaN equals NaN."""
    actual, expected = tree_leaves(to_cpu(actual)), tree_leaves(to_cpu(expected))
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    for got, want in zip(actual, expected):
        if isinstance(want, torch.Tensor | float | complex):
            tolerance = EXACT if exact else TOLERANCE.get(torch.as_tensor(want).dtype, EXACT)
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
        else:
            assert got == want, f"{got!r} != {want!r}"


def check(fn, *args, grad=False, exact=False, **kwargs):
    """Run `fn` on copies of the CPU arguments on both devices. With `grad`, compare gradients too."""

    def run(device):
        def leaf(t):
            return t.detach().to(device, copy=True).requires_grad_(grad and t.is_floating_point())

        moved = tree_map_only(torch.Tensor, leaf, (args, kwargs))
        results = fn(*moved[0], **moved[1])
        assert all(r.device.type == device for r in tree_leaves(results) if isinstance(r, torch.Tensor))
        return (results, gradients(results, moved)) if grad else results

    assert_close(run("npu"), run("cpu"), exact=exact)


def gradients(outputs, inputs):
    """The gradients for cotangents that are the same on every device."""
    outputs, inputs = (
        [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]
        for tree in (outputs, inputs)
    )
    if not outputs:
        return []
    source = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(t.shape, dtype=t.dtype, generator=source).to(t.device) for t in outputs]
    return torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
