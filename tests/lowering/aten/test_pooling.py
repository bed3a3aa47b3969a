import pytest
import torch
import torch.nn.functional as F

from against_cpu import check

pytestmark = pytest.mark.usefixtures("ideal")


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        {"kernel_size": (2, 3), "stride": 3},
        {"kernel_size": (10, 5), "stride": 1, "padding": 2},
        {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": 2},
    ],
    ids=str,
)
def test_max_pool_points_where_the_cpu_does_among_ties_and_nans(options):
    x = torch.randint(3, (2, 3, 11, 8)).float()
    x[0, 0] = -torch.inf
    x[0, 1, ::3, ::2] = torch.nan
    check(F.max_pool2d, x, return_indices=True, grad=True, **options)


@pytest.mark.parametrize("options", [{}, {"count_include_pad": False}, {"divisor_override": -3}], ids=str)
def test_avg_pool_over_the_edge(options):
    check(F.avg_pool2d, torch.randn(2, 12, 8), (10, 3), (3, 2), 1, ceil_mode=True, grad=True, **options)


def test_integer_averages_truncate():
    check(F.avg_pool2d, torch.randint(-9, 9, (2, 6, 6)), 3, 2, 1)


def test_an_infinity_stays_in_its_windows():
    x = torch.randn(1, 7, 20)
    x[0, 3, 11] = torch.inf
    check(F.adaptive_avg_pool2d, x, (9, 2), grad=True)


@pytest.mark.parametrize(("pool", "rank"), [(F.fractional_max_pool2d, 2), (F.fractional_max_pool3d, 3)])
def test_fractional_max_pool(pool, rank):
    samples = torch.rand(2, 3, rank)

    def pooled(x):
        return pool(x, 2, (3, 4, 1)[:rank], return_indices=True, _random_samples=samples.to(x.device))

    check(pooled, torch.randn(2, 3, *(9, 11, 5)[:rank]), grad=True)


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_out_of_range_raises(index):
    with pytest.raises(RuntimeError, match=f"invalid max index: {index}"):
        F.max_unpool2d(torch.ones(1, 1, 1).npu(), torch.tensor([[[index]]]).npu(), 2).cpu()
