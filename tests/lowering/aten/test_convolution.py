import pytest
import torch
import torch.nn.functional as F

import npujax
from against_cpu import assert_close, check

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("ideal")

CASES = {
    "pointwise": ((2, 4, 5, 6), (3, 4, 1, 1), {}),
    "pointwise-strided": ((2, 4, 6, 7), (3, 4, 1, 1), {"stride": (2, 3), "padding": (0, 1)}),
    "patches": ((2, 3, 9, 8), (4, 3, 4, 4), {"stride": 4}),
    "grouped": (
        (2, 4, 9, 8),
        (6, 2, 3, 2),
        {"stride": (2, 3), "padding": (3, 1), "dilation": 2, "groups": 2},
    ),
    "depthwise": ((2, 3, 7, 6), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise-strided": ((2, 3, 8, 7), (3, 1, 3, 2), {"stride": 2, "padding": 3, "groups": 3}),
    "depthwise-multiplied": ((2, 3, 11), (6, 1, 3), {"stride": 2, "groups": 3}),
    "depthwise-long": ((1, 2, 70), (2, 1, 60), {"stride": 2, "groups": 2}),
    "volume": ((1, 4, 5, 4, 6), (2, 2, 2, 3, 2), {"stride": (2, 1, 3), "padding": 1, "groups": 2}),
    "no-batch": ((0, 2, 5), (3, 2, 2), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_convolution_and_its_transpose(case):
    shape, weight, options = CASES[case]
    rank = len(shape) - 2

    def there_and_back(x, weight, bias):
        y = getattr(F, f"conv{rank}d")(x, weight, bias, **options)
        return y, getattr(F, f"conv_transpose{rank}d")(y, weight, **options)

    check(there_and_back, torch.randn(shape), torch.randn(weight) / 3, torch.randn(weight[0]), grad=True)


@pytest.mark.parametrize("window", [1, 2])
def test_output_padding_beyond_the_stride(window):
    x, weight = torch.randn(2, 2, 4, 3), torch.randn(2, 3, window, window)
    check(F.conv_transpose2d, x, weight, output_padding=2, dilation=3, grad=True)


def test_second_derivative():
    def penalty(x, weight):
        y = F.conv2d(x, weight, stride=2, padding=1)
        return torch.autograd.grad((y * y).sum(), x, create_graph=True)

    check(penalty, torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3) / 3, grad=True)


@pytest.mark.parametrize(
    ("op", "rank", "options"),
    [
        (aten.thnn_conv2d, 2, ([2, 1], [1, 0])),
        (aten.slow_conv3d, 3, ()),
        (aten.slow_conv_dilated2d, 2, ([1, 1], [0, 1], [2, 1])),
        (aten.slow_conv_transpose2d, 2, ([2, 2], [1, 0], [1, 0])),
        (aten.slow_conv_transpose3d, 3, ()),
    ],
)
def test_other_spellings(op, rank, options):
    x, weight = torch.randn(1, 2, *[4] * rank), torch.randn(2, 2, *[2] * rank)
    check(op, x, weight, [2] * rank, torch.randn(2), *options, grad=True)


def test_spellings_that_the_cpu_lacks():
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(4, 1, 2, 2)
    on_npu, options = (x.npu(), weight.npu()), ([1, 1], [0, 0], [1, 1])
    expected = F.conv2d(x, weight, groups=2)
    assert_close(aten._conv_depthwise2d(*on_npu, [2, 2], None, *options), expected)
    assert_close(aten.convolution_overrideable(*on_npu, None, *options, False, [0, 0], 2), expected)


def test_conv_tbc():
    check(torch.conv_tbc, torch.randn(5, 2, 3), torch.randn(2, 3, 4), torch.randn(4), 1)


def test_half_input_with_float_weight_raises():
    with pytest.raises(RuntimeError, match="should be the same"):
        F.conv1d(torch.ones(1, 1, 3).half().npu(), torch.ones(1, 1, 2).npu())


def test_hf32_rounds_the_factors_but_not_the_bias_or_its_gradient():
    fine = torch.full((1, 1, 1), 1 + 2.0**-20)
    with npujax.configure(chip="Ascend910B3"):
        bias = fine.flatten().npu().requires_grad_()
        y = F.conv1d(fine.npu(), fine.npu(), bias)
        y.backward(fine.npu())
        assert (y.item(), bias.grad.item()) == (2 + 2.0**-20, fine.item())


def test_no_input_channels():
    check(torch.nn.functional.conv1d, torch.rand(2, 0, 5), torch.rand(3, 0, 2), torch.rand(3), grad=True)
