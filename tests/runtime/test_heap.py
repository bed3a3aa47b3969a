import pytest
import torch

from npujax.runtime import heap


@pytest.mark.parametrize(
    ("type_", "fits"),
    [
        ("f32", True),
        ("2048x2048xf32", True),
        ("2048x2048xf64", False),
        ("2048x2048xcomplex<f32>", False),
        ("2048x4096xbf16", False),
        ("0x4096x4096xf32", True),
    ],
)
def test_arrays_are_counted_as_xla_may_store_them(type_, fits):
    assert heap.fits_in_blocks(f"%0 = stablehlo.abs %arg0 : tensor<{type_}>") is fits


@pytest.mark.parametrize("rows", [1024, 3072])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_xla_logs_nothing_about_large_scratch_arrays(capfd, rows, dtype):
    x = torch.ones(rows, 4, dtype=dtype).npu()
    assert ((x @ x.t()).tanh() @ x).float().mean().item() == pytest.approx(rows, rel=0.01)
    assert capfd.readouterr().err == ""
