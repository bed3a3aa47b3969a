"""Reductions, scans, sorting, histograms and distances, where OpInfo does not reach."""

import math

import pytest
import torch
from torch import tensor

from against_cpu import assert_close, check
from npujax.lowering.aten import distances

NAN, INF = math.nan, math.inf
AWKWARD = tensor([1.0, -NAN, -0.0, INF, 0.0, NAN, -INF, 1.0, -2.0, 1e-42, -1e-42])


@pytest.mark.parametrize(("shape", "dim"), [((-1,), 0), ((-1, 4), 0), ((2, -1), 1)])
def test_long_sums_are_accurate(shape, dim):
    x = (torch.rand(1 << 20) + 1).view(shape)
    for fn in (torch.sum, torch.mean, torch.cumsum):
        got = fn(x.npu(), dim).cpu()
        torch.testing.assert_close(got.double(), fn(x.double(), dim), rtol=5e-7, atol=0)


@pytest.mark.parametrize("n", [41, 47, 55])
def test_equal_values_have_an_exact_mean_and_no_variance(n):
    x = torch.ones(3, n).npu()
    assert (x.mean().item(), x.mean(1).tolist(), (x * 0.1).std(1).tolist()) == (1, [1] * 3, [0] * 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nan_and_signed_zeros(ideal, dtype):
    def ranked(x):
        return [
            *(x.sort(stable=True, descending=down) for down in (False, True)),
            *(x[:9].topk(8, largest=largest).values for largest in (False, True)),
            *(fn(x[:9], 0) for fn in (torch.max, torch.min, torch.cummax, torch.cummin, torch.median)),
            x.nanmedian(),
            torch.searchsorted(x[[6, 8, 0, 3]], x[:9]),
            torch.isin(x, x[:4].repeat(5)),
        ]

    check(ranked, AWKWARD.to(dtype), exact=True)


def test_the_first_extreme_wins():
    x = tensor([[1.0, 3, 3, 1], [2, NAN, 5, NAN], [-INF] * 4])
    check(lambda x: (x.max(1), x.min(1), x.argmax(), x[0].argmin(), x[0, 0].argmax(0), (x > 2).max(0)), x)


def test_complex_values():
    x = torch.randn(3, 4, dtype=torch.complex64)
    ops = (torch.sum, torch.prod, torch.mean, torch.std_mean, torch.cumsum, torch.cumprod, torch.any)
    check(lambda x: [fn(x, 1) for fn in (*ops, torch.logsumexp, torch.logcumsumexp)] + [x.norm(3)], x)


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize("dim", [None, 0, -1])
def test_unique(unique, dim):
    check(unique, torch.randint(-1, 1, (9, 2, 2)), return_inverse=True, return_counts=True, dim=dim)


def test_values_on_bin_edges():
    x = torch.arange(101.0)
    check(lambda x: (x.histc(100), x.histc(49, 0, 98), x.histc(7, 3, 52), x.histogram(50)[0]), x, exact=True)


def test_histc_counts_integers():
    x = torch.randint(8, (50,), dtype=torch.int32)
    assert_close(x.npu().histc(8, 0, 7), x.float().histc(8, 0, 7).int())


@pytest.mark.parametrize("p", [0.5, 2, INF])
def test_distances_in_blocks(monkeypatch, p):
    monkeypatch.setattr(distances, "BLOCK", 60)
    x, y = torch.randn(2, 1, 5, 3), torch.randn(2, 2, 3)
    check(lambda x, y: (torch.cdist(x, y, p), torch.pdist(x.view(10, 3), p)), x, y, grad=True)


@pytest.mark.parametrize(("rows", "p"), [(4, 1), (30, 2)])
def test_cdist_in_half(rows, p):
    x, y = (torch.randn(2, rows, 8) * 200).half()
    assert_close(torch.cdist(x.npu(), y.npu(), p), torch.cdist(x.float(), y.float(), p).half())


@pytest.mark.parametrize("invert", [False, True])
def test_isin_with_a_number(invert):
    check(lambda x: (torch.isin(1, x, invert=invert), torch.isin(x, 1, invert=invert)), torch.arange(3))


@pytest.mark.filterwarnings("ignore:_aminmax is deprecated")
def test_deprecated_aminmax():
    check(lambda x: (torch._aminmax(x), torch._aminmax(x, 1, True)), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda x: x[:0].max(), RuntimeError),
        (lambda x: x[:0].median(0), IndexError),
        (lambda x: x[:0].mode(), IndexError),
        (lambda x: x.long().var(), RuntimeError),
        (lambda x: x.cfloat().amax(), NotImplementedError),
        (lambda x: (x / 0).histc(), RuntimeError),
        (lambda x: (-x).long().bincount(), RuntimeError),
        (lambda x: torch.searchsorted(x, x, sorter=x.long()), RuntimeError),
        (lambda x: torch.segment_reduce(x, "sum", lengths=x.long()), RuntimeError),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_errors(fn, error, device):
    with pytest.raises(error):
        fn(tensor([1.0, 2.0, 3.0], device=device)).cpu()


def test_histc_rejects_an_infinite_range_at_the_call():
    with pytest.raises(RuntimeError, match=r"range of \[1.0, inf\] is not finite"):
        tensor([1, torch.inf]).npu().histc()
    assert tensor([1.0, 2.0, 1.0]).npu().histc(4, 5, 5).tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize(
    "fn",
    [
        torch.sum,
        torch.mean,
        lambda x: x.sum((0, 2, 3)),
        lambda x: x.norm(),
        lambda x: (x * x.new_tensor([1, -1]).repeat(16)).var(),
        lambda x: torch.nn.functional.mse_loss(x, x * 2),
        lambda x: torch.nn.functional.conv2d(x, x.new_ones(32, 32, 1, 1)).sum((0, 2, 3)),
    ],
)
def test_sums_over_many_axes_stay_accurate(fn, ideal):
    x = torch.full((32,) * 4, 0.1)
    torch.testing.assert_close(fn(x.npu()).cpu().double(), fn(x.double()), rtol=1e-5, atol=0)


def test_edge_cases_of_topk_and_unique():
    check(lambda x: x.topk(0), tensor(4.5))
    check(lambda x: torch._unique2(x, True, False, True), tensor([[1.0, 2.0, 1.0]]))


def test_renorm_counts_non_zeros_as_ascend_does():
    x = tensor([[4.0, 0.0, 2.0], [0.0, 3.0, 0.0]])
    assert_close(x.npu().renorm(0, 0, 1), x * tensor([[0.5], [1]]))
