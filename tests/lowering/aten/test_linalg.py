"""What OpInfo leaves out of linear algebra and FFT: failures, `info`, pivoting, and unusual sizes."""

import pytest
import torch
from torch import linalg

import npujax
from against_cpu import assert_close, check

SINGULAR = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
NAN = torch.full((3, 3), torch.nan)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
@pytest.mark.parametrize(
    ("fn", "a"),
    [
        (linalg.inv, SINGULAR),
        (linalg.inv, torch.stack([torch.eye(2), SINGULAR])),
        (lambda a: linalg.inv_ex(a, check_errors=True), SINGULAR),
        (lambda a: linalg.solve(a, a), SINGULAR),
        (lambda a: linalg.solve_ex(a, a, check_errors=True), SINGULAR),
        (linalg.cholesky, SINGULAR),
        (linalg.cholesky, NAN),
        (torch.cholesky, SINGULAR),
        (torch.cholesky_inverse, torch.zeros(2, 2)),
        (linalg.lu_factor, SINGULAR),
        (linalg.svd, NAN),
        (linalg.eigh, NAN),
    ],
)
def test_failure_raises_at_the_call_as_on_the_cpu(fn, a):
    with pytest.raises(RuntimeError) as expected:
        fn(a)
    with pytest.raises(RuntimeError) as actual:
        fn(a.npu())
    assert actual.type is expected.type
    if fn is not linalg.eigh:  # Its message quotes a code that depends on the LAPACK build.
        assert str(expected.value).endswith(str(actual.value))


def test_eig_refuses_nan():
    with pytest.raises(RuntimeError, match="infs or NaNs"):
        linalg.eigvals(NAN.npu()).cpu()


def test_svd_of_infinity_ends():
    assert linalg.svdvals(torch.full((3, 3), torch.inf).npu()).cpu().isnan().all()


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_info_names_the_first_indefinite_minor(upper):
    a = torch.eye(7) + 0.1 - 2 * torch.diag_embed(torch.ones(8, 7).triu())
    check(lambda a: linalg.cholesky_ex(a, upper=upper).info, a)


def test_ex_functions_read_nothing():
    with npujax.configure(mode="graph"):
        a = SINGULAR.npu()
        before = npujax.metrics().executions
        infos = [f(a).info for f in (linalg.inv_ex, linalg.cholesky_ex, linalg.lu_factor_ex)]
        assert npujax.metrics().executions == before
    assert [info.item() for info in infos] == [2, 2, 2]


@pytest.mark.parametrize("pivot", [0, 3])
@pytest.mark.parametrize(
    "solve", [linalg.lu_solve, linalg.ldl_solve, lambda a, p, b: torch.lu_unpack(a, p)[0]]
)
def test_pivots_out_of_range_raise(solve, pivot):
    a, pivots = torch.eye(2).npu(), torch.tensor([pivot, 2], dtype=torch.int32).npu()
    with pytest.raises(RuntimeError, match="pivots must be between 1 and 2"):
        solve(a, pivots, a).cpu()


@pytest.mark.parametrize(
    ("dtype", "hermitian"), [(torch.float32, False), (torch.complex64, False), (torch.complex64, True)]
)
def test_ldl_of_indefinite_matrices(dtype, hermitian):
    a, b = torch.randn(4, 6, 6, dtype=dtype), torch.randn(4, 6, 2, dtype=dtype)
    ld, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    assert (pivots < 0).any() and (pivots > 0).any()
    a[0] = 0
    check(linalg.ldl_factor_ex, a, hermitian=hermitian)
    check(linalg.ldl_solve, ld, pivots, b, hermitian=hermitian)


@pytest.mark.parametrize("transposed", [False, True])
def test_determinant_gradients_for_both_memory_orders(transposed):
    check(lambda a: linalg.det(a.mT if transposed else a), torch.randn(3, 3), grad=True)
    check(lambda a: linalg.slogdet(a.mT if transposed else a)[1], torch.randn(3, 3), grad=True)


@pytest.mark.parametrize("driver", ["gelsd", "gelss"])
def test_lstsq_of_deficient_rank(driver):
    check(linalg.lstsq, torch.randn(5, 2) @ torch.randn(2, 3), torch.randn(5), 1e-4, driver=driver)


def test_matrix_exp_scales_each_matrix_by_its_own_norm():
    a = torch.stack([torch.zeros(3, 3), torch.randn(3, 3), -1e7 * torch.eye(3), NAN])
    assert_close(linalg.matrix_exp(a.npu()), linalg.matrix_exp(a.double()).float())


def test_half_is_factored_in_fp32():
    a = (torch.randn(4, 4) + 4 * torch.eye(4)).half()
    assert_close(linalg.qr(a.npu()), [x.half() for x in linalg.qr(a.float())])


@pytest.mark.parametrize("fn", [torch.fft.fftn, torch.fft.rfftn, torch.fft.irfftn, torch.fft.hfftn])
def test_fft_over_more_axes_than_xla_takes_at_once(fn):
    check(fn, torch.randn(2, 3, 2, 3, 4), norm="ortho")
