import pytest
import torch
import torch.nn.functional as F

from against_cpu import check

pytestmark = pytest.mark.usefixtures("ideal")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_shrinking_one_axis_and_stretching_the_other(options):
    check(F.interpolate, torch.randn(1, 2, 37, 4), scale_factor=(0.13, 9.3), grad=True, **options)


@pytest.mark.parametrize("size", [(7,), (7, 7), (7, 130), (3, 7, 7)], ids=str)
def test_nearest_with_a_factor_that_rounding_hides(size):
    check(F.interpolate, torch.randn(1, 1, *size), scale_factor=2.1, grad=True)


def test_a_nan_in_the_grid_reaches_the_result():
    check(
        F.grid_sample, torch.ones(1, 1, 4, 4), torch.full((1, 1, 1, 2), torch.nan), "bicubic", "zeros", True
    )


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_images_are_within_a_level_of_the_cpus_fixed_point(mode):
    image = torch.randint(256, (1, 3, 20, 9), dtype=torch.uint8)
    actual, expected = (F.interpolate(x, (7, 14), mode=mode, antialias=True) for x in (image.npu(), image))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "align_corners"), [("bilinear", True), ("nearest", False), ("bicubic", False)]
)
def test_grid_points_on_pixels_edges_and_beyond(mode, padding_mode, align_corners):
    grid = torch.cartesian_prod(*[torch.arange(-14, 15) / 4] * 2).view(1, 29, 29, 2)
    check(F.grid_sample, torch.randn(1, 2, 5, 3), grid, mode, padding_mode, align_corners, grad=True)


@pytest.mark.parametrize(("size", "align_corners"), [((2, 1, 3, 4), True), ((2, 1, 3, 1, 4), False)])
def test_affine_grid(size, align_corners):
    check(F.affine_grid, torch.randn(2, len(size) - 2, len(size) - 1), size, align_corners, grad=True)
