"""Losses, where OpInfo does not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import npujax
from against_cpu import assert_close, check


@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 2)])
def test_int32_class_targets(shape):
    def loss(x, target, weight):
        return F.nll_loss(x, target if x.is_cpu else target.int(), weight, ignore_index=1)

    weight = torch.rand(5)
    x, target = torch.randn(*shape[:1], 5, *shape[1:]), torch.randint(5, shape)
    check(lambda x, target: loss(x, target, weight.to(x.device)), x, target, grad=True)


@pytest.mark.parametrize("shape", [(2,), (2, 1, 1)])
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_target_out_of_range_raises(mode, shape, bad):
    x, target = torch.zeros(2, 3, *shape[1:]).npu(), tensor([0, bad]).view(shape).npu()
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        F.nll_loss(x, target).item()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("target", [[], [-100, -100], [-100, 1]])
def test_ignored_targets_do_not_count(reduction, target):
    x = tensor([[-math.inf, math.nan], [-math.inf, -1.0]])[: len(target)]
    check(F.nll_loss, x, tensor(target, dtype=torch.int64), reduction=reduction, grad=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.binary_cross_entropy(x, x / 2),
        lambda x: F.binary_cross_entropy(x / 2, x),
        lambda x: F.multi_margin_loss(x, x[1].long()),
        lambda x: F.multilabel_margin_loss(x, x.long()),
        lambda x: F.ctc_loss(x.view(1, 1, 2), x[1:].long(), [1], [1]),
    ],
)
def test_values_out_of_range_raise(fn):
    with pytest.raises(RuntimeError):
        fn(tensor([0.0, 2.0]).npu()).item()


def test_saturated_probabilities():
    check(F.binary_cross_entropy, tensor([0.0, 1, 0, 1]), tensor([0.0, 0, 1, 1]), reduction="none")


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize(
    "targets", [[1, 1, 2, 3, 3, 2], [[1, 1, 2], [9, 9, 9], [3, 3, 9], [2, 9, 9], [9] * 3]]
)
def test_ctc_with_repeated_empty_and_impossible_targets(targets, zero_infinity):
    log_probs = torch.randn(6, 5, 4).log_softmax(2)
    options = {"reduction": "none", "zero_infinity": zero_infinity}
    check(F.ctc_loss, log_probs, tensor(targets), [6, 4, 2, 5, 0], [3, 0, 2, 1, 0], grad=True, **options)


def test_ctc_in_half_and_with_new_lengths():
    log_probs, targets = torch.randn(6, 2, 4).log_softmax(2).half(), tensor([[1, 2], [3, 1]])

    def run(*lengths):
        got = F.ctc_loss(log_probs.npu(), targets.npu(), *lengths, reduction="none")
        assert_close(got, F.ctc_loss(log_probs.float(), targets, *lengths, reduction="none").half())
        return npujax.metrics().compiles

    assert run([6, 5], [2, 1]) == run([4, 6], [1, 2])


def test_the_mean_of_no_losses_has_an_empty_gradient():
    x = torch.empty(0, 4, device="npu", requires_grad=True)
    for loss in torch.nn.MSELoss(), torch.nn.SmoothL1Loss(), torch.nn.HuberLoss(), torch.nn.SoftMarginLoss():
        assert torch.autograd.grad(loss(x, x.detach()), x)[0].cpu().shape == (0, 4)
