import math
import operator

import pytest
import torch
import torch.nn.functional as F
from scipy import special

import npujax
from against_cpu import assert_close, check

aten = torch.ops.aten
EDGES = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 2, -3, 0.1, -12.5, 200, 190.5])


def each(*fns):
    """Several ops as one, so that they compile together."""
    return lambda *args: [fn(*args) for fn in fns]


def floor_div(x, y):
    return torch.div(x, y, rounding_mode="floor")


def trunc_div(x, y):
    return torch.div(x, y, rounding_mode="trunc")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_arithmetic_with_scalars_is_bit_equal(dtype):
    def fn(x):
        return x + 0.1, 0.1 - x, x * 0.1, x / 0.1, 3 / x, x // 0.1, x % 0.3, 7.1 % x, x**2, x**1.3, x > 0.1

    check(fn, torch.randn(512).to(dtype) * 5, exact=True)


def test_division_is_not_a_product_with_the_reciprocal():
    def fn(x):
        return x / 41, trunc_div(x, 41), x / x[:, None], (x / 7).round(decimals=2)

    check(fn, torch.arange(1.0, 100), exact=True)


def test_powers_of_the_base_are_exact():
    n = torch.arange(-30.0, 30)
    assert_close((n.npu().exp2(), (2**n).npu().log2()), (2**n, n), exact=True)
    assert_close((10 ** torch.arange(10)).npu().log10(), torch.arange(10.0), exact=True)


def test_a_new_exponent_compiles_nothing():
    x = torch.rand(4).npu()
    (x**1.25).cpu()
    before = npujax.metrics().compiles
    (x**1.75).cpu()
    assert npujax.metrics().compiles == before


@pytest.mark.parametrize("fn", [floor_div, trunc_div, operator.floordiv, operator.mod, torch.fmod])
@pytest.mark.parametrize("scalar", [False, True])
def test_integer_division_by_zero_raises(fn, scalar):
    x = torch.arange(3).npu()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fn(x, 0 if scalar else x).cpu()


@pytest.mark.parametrize(
    "fn",
    [
        F.gelu,
        lambda x: x.softmax(0),
        lambda x: x.clamp(min=300),
        lambda x: x.bool()[None] @ x.bool(),
        lambda x: x**-1,
        lambda x: x.float() << 1,
        lambda x: x.cfloat() < 1,
        lambda x: F.gelu(x.float(), approximate="exact"),
        lambda x: torch.complex(x.float(), x.half()),
        lambda x: torch._masked_softmax(x.float(), x[:2] > 0, 0, 2),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_refusals(fn, device):
    with pytest.raises(RuntimeError):
        fn(torch.ones(3, dtype=torch.int8, device=device)).cpu()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("bounds", [(None, 300), (-300, None), (-1, None), (None, -1), (-300, 300)])
def test_a_bound_outside_the_dtype_is_treated_as_this_torch_treats_it(dtype, bounds):
    def outcome(device):
        try:
            return torch.tensor([0, 5, 100], dtype=dtype, device=device).clamp(*bounds).tolist()
        except RuntimeError:
            return "refused"

    assert outcome("npu") == outcome("cpu")


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_edges(dtype):
    values = torch.tensor([-128, -7, -1, 1, 2, 3, 8, 64, 127], dtype=dtype)
    ops = [floor_div, operator.mod, operator.pow, operator.lshift, operator.rshift, torch.gcd]
    check(each(*ops), values[1:, None], values)


def test_scalar_overloads():
    def fn(x):
        y = x.clone()
        y <<= 2
        y |= 1
        y %= 7
        y //= 2
        y **= 2
        return (
            y,
            x & 3,
            5 ^ x,
            1 << x,
            x >> 1,
            9 % x,
            9 // x,
            2**x,
            x**1.5,
            x % 2.5,
            x.copysign(-1),
            x.xlogy(2),
        )

    check(fn, torch.arange(1, 6, dtype=torch.int32))


def test_floating_edges():
    unary = [torch.sign, torch.angle, torch.log2, torch.digamma, torch.logit, torch.nan_to_num, F.softshrink]
    check(each(*unary, torch.special.erfcx, torch.special.log_ndtr, torch.special.entr), EDGES)
    binary = [floor_div, torch.div, torch.remainder, torch.pow, torch.hypot, torch.xlogy]
    check(each(*binary), EDGES[:, None], EDGES)
    numbers = EDGES[~EDGES.isnan()]
    check(torch.special.zeta, EDGES[EDGES.isfinite(), None], EDGES[EDGES.isfinite()])
    check(each(torch.igamma, torch.igammac), numbers[:, None], numbers)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ops_that_depend_on_the_stored_type(dtype):
    def fn(x):
        return x.nan_to_num(), x[5:].nextafter(x[:1] + 1), F.hardshrink(x, 0.1), x[5:].frexp()

    check(fn, EDGES.to(dtype), exact=True)


def test_complex():
    def fn(z, w):
        unary = [torch.sgn, torch.angle, torch.log2, torch.sigmoid, torch.conj_physical, torch.nan_to_num]
        return (
            each(*unary)(z),
            z**w,
            z**1.5,
            z / w,
            z.logaddexp(w),
            z.lerp(w, 0.7),
            z.clone().conj_physical_(),
        )

    check(fn, *torch.randn(2, 16, dtype=torch.complex64) * 2)


def test_bessel_functions_reach_double_precision(ideal):
    """Against SciPy, because some of torch's CPU kernels are good to six digits only."""
    x = torch.cat([torch.logspace(-6, 2, 60), torch.linspace(1.9, 2.2, 10)]).double()
    ours = [
        torch.special.bessel_j0,
        torch.special.bessel_j1,
        torch.special.bessel_y0,
        torch.special.bessel_y1,
    ]
    ours += [torch.special.modified_bessel_k0, torch.special.modified_bessel_k1, torch.special.airy_ai]
    theirs = [special.j0, special.j1, special.y0, special.y1, special.k0, special.k1]
    theirs += [lambda x: special.airy(x)[0], lambda x: special.airy(-x)[0]]
    results = each(*ours, lambda x: torch.special.airy_ai(-x))(x.npu())
    for actual, expected in zip(results, each(*theirs)(x.numpy()), strict=True):
        torch.testing.assert_close(actual.cpu(), torch.from_numpy(expected), rtol=1e-11, atol=1e-13)


def test_polynomials_take_scalars():
    def fn(x):
        return torch.special.legendre_polynomial_p(x, 5), torch.special.chebyshev_polynomial_u(0.3, x * 9)

    check(fn, torch.linspace(-1, 1, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_activation_gradients(dtype):
    def fn(x):
        in_place = F.elu_(x * 1, 0.5), F.leaky_relu_(x * 1, 0.2), F.celu_(x * 1, 2.0)
        return *in_place, F.silu(x), F.mish(x), F.gelu(x, approximate="tanh"), x.logit(0.25)

    check(lambda *xs: [fn(x)[i] for i, x in enumerate(xs)], *torch.randn(7, 32).to(dtype), grad=True)


def test_fused_and_forward_mode_ops():
    def fn(x, dx, g):
        jvps = (
            aten.glu_jvp(F.glu(x), x, dx, 1),
            aten.glu_backward_jvp(aten.glu_backward(g, x, 1), g, x, g, dx, 1),
        )
        return jvps, aten._add_relu(x, dx, alpha=2), aten._add_relu(x, 0.5, 2), aten._add_relu_(x.clone(), dx)

    check(fn, torch.randn(3, 4), torch.randn(3, 4), torch.randn(3, 2))


def test_softmax_from_half_to_float():
    x, grad = torch.randn(3, 8).half(), torch.randn(3, 8)
    for forward, backward in (
        (aten._softmax, aten._softmax_backward_data),
        (aten._log_softmax, aten._log_softmax_backward_data),
    ):
        y, expected = forward(x.npu(), 1, True), forward(x.float(), 1, False)
        assert_close(y, expected)
        assert_close(backward(grad.npu(), y, 1, torch.half), backward(grad, expected, 1, torch.float).half())


@pytest.mark.parametrize(("mask_type", "shape"), [(0, (4, 4)), (1, (2, 4)), (2, (2, 3, 4, 4))])
def test_masked_softmax(mask_type, shape):
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = False
    check(torch._masked_softmax, torch.randn(2, 3, 4, 4), mask, 3, mask_type, grad=mask_type == 2)


def test_foreach():
    def fn(xs, ys):
        zs = torch._foreach_add(xs, ys, alpha=2)
        torch._foreach_mul_(zs, xs[0].sum())
        torch._foreach_addcdiv_(zs, xs, ys, [0.1, 0.2])
        torch._foreach_addcmul_(zs, xs, ys, torch.tensor([0.1, 0.2]))
        torch._foreach_lerp_(zs, xs, 0.3)
        torch._foreach_maximum_(zs, 0.1)
        torch._foreach_div_(zs, torch._foreach_sqrt(ys))
        torch._foreach_copy_(ys, torch._foreach_pow(0.9, xs))
        torch._foreach_zero_(xs)
        return xs, ys, torch._foreach_pow(zs, 1.5), torch._foreach_norm(zs), torch._foreach_max(zs)

    check(fn, [torch.randn(3), torch.randn(2, 2)], [torch.rand(3) + 1, torch.rand(2, 2) + 1])


def test_hardsigmoid_truncates_integers_as_ascend_does():
    x = torch.tensor([-9, 0, 2, 3, 2**31 - 1], dtype=torch.int32).npu()
    y = torch.nn.functional.hardsigmoid(x)
    assert (y.dtype, y.tolist()) == (torch.int32, [0, 0, 0, 1, 1])


@pytest.mark.filterwarnings("ignore:where received a uint8 condition")
def test_where_takes_a_uint8_condition():
    check(torch.where, torch.tensor([2, 0, 1], dtype=torch.uint8), torch.ones(3), torch.zeros(3), grad=True)


def test_the_950_compares_with_cpu_tensors_of_any_size():
    x, y = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([[2.0], [1.0]])
    compare = each(torch.eq, torch.lt, torch.maximum, lambda a, b: torch.ge(b, a))
    with npujax.configure(chip="Ascend950"):
        results = compare(x.npu(), y)
        assert all(result.device.type == "npu" for result in results)
        assert_close(results, compare(x, y))
        with pytest.raises(RuntimeError, match="same device"):
            x.npu() + y
    with pytest.raises(RuntimeError, match="same device"):
        compare(x.npu(), y)


@pytest.mark.parametrize(("chip", "expected"), [("Ascend910B3", [1, math.inf]), ("ideal", [1, 2**14])])
def test_a_card_rounds_the_power_of_ldexp(chip, expected):
    with npujax.configure(chip=chip):
        assert torch.full([2], 0.25).half().npu().ldexp(torch.tensor([2, 16]).npu()).tolist() == expected


def test_a_card_rounds_integers_to_decimals():
    x = torch.tensor([15, -7]).npu()
    assert x.round(decimals=1).tolist() == [15, -7]
    with npujax.configure(chip="ideal"), pytest.raises(NotImplementedError):
        x.round(decimals=1)
