import pytest
import torch
import torch_npu
from torch.nn import functional

from against_cpu import assert_close, check


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_running_statistics(training):
    def fn(x, weight, bias, mean, var):
        mean, var = mean.detach(), var.detach()
        return functional.batch_norm(x, mean, var, weight, bias, training, 0.3), mean, var

    check(fn, torch.randn(4, 3, 5), *torch.rand(4, 3), grad=True)


def test_a_large_mean_does_not_cancel_the_variance():
    x = 1000 + torch.randn(2, 64)
    assert_close(functional.layer_norm(x.npu(), [64]).std(1, correction=0), torch.ones(2))


def test_half_inputs_keep_fp32_statistics_and_parameter_gradients():
    x, weight, bias = torch.randn(64, 3, 8).half(), torch.rand(3), torch.rand(3)
    check(
        lambda *args: torch.native_batch_norm(*args, None, None, True, 0.1, 1e-5), x, weight, bias, grad=True
    )
    assert torch.native_layer_norm(x.npu(), [8], None, None, 1e-5)[1].dtype is torch.float32


def test_channels_last_is_kept():
    x = torch.randn(2, 3, 3, 4).npu().requires_grad_().permute(0, 3, 1, 2)
    for y in (functional.batch_norm(x, None, None, training=True), functional.group_norm(x, 2)):
        assert y.stride() == x.stride()
        y.relu_().sum().backward()


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    v = torch.randn(3, 4, 5)
    check(torch._weight_norm, v, torch.norm_except_dim(v, 2, dim) + 1, dim, grad=True)


def test_update_stats():
    def fn(x, mean, var):
        return torch.batch_norm_update_stats(x, mean, var, 0.2), mean, var

    check(fn, torch.randn(4, 3, 2), *torch.rand(2, 3))


def test_the_synchronised_pieces_add_up_to_one_batch_norm():
    x, grad, (weight, bias, *running) = torch.randn(7, 3, 4), torch.randn(7, 3, 4), torch.rand(4, 3)
    w, b, *tracked = (t.npu() for t in (weight, bias, *running))
    xs, grads, counts = x.npu().split([2, 5]), grad.npu().split([2, 5]), torch.tensor([8, 20]).int().npu()
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias)]
    y = functional.batch_norm(leaves[0], *running, *leaves[1:], True, 0.1, 1e-5)

    local = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in xs)))
    stats = torch.batch_norm_gather_stats_with_counts(xs[0], *local, *tracked, 0.1, 1e-5, counts.float())
    ys = [torch.batch_norm_elemt(part, w, b, *stats, 1e-5) for part in xs]
    sums = [torch.batch_norm_backward_reduce(*pair, *stats, w, True, True, True) for pair in zip(grads, xs)]
    sums = [first + second for first, second in zip(*sums)]
    grad_xs = [
        torch.batch_norm_backward_elemt(*pair, *stats, w, *sums[:2], counts) for pair in zip(grads, xs)
    ]

    expected = (y, running, torch.autograd.grad(y, leaves, grad))
    assert_close((torch.cat(ys), tracked, torch.cat(grad_xs), sums[2:]), expected)


def test_gathering_equal_counts():
    x = torch.randn(2, 6, 3)
    means, invstds = x.mean(1).npu(), x.var(1, correction=0).rsqrt().npu()
    pooled = torch.batch_norm_gather_stats(x[0].npu(), means, invstds, None, None, 0.1, 0.0, 6)
    assert_close(pooled, (x.mean((0, 1)), x.var((0, 1), correction=0).rsqrt()))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_keeps_an_internal_format(training):
    torch.npu.config.allow_internal_format = True
    x, (mean, var) = torch.randn(2, 3, 4, 4), torch.rand(2, 3)
    y = functional.batch_norm(x.npu().npu_format_cast(3), mean.npu(), var.npu(), training=training)
    assert torch_npu.get_npu_format(y) == 3
    assert_close(y, functional.batch_norm(x, mean, var, training=training))
