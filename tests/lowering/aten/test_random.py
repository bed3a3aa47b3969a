import math

import pytest
import torch
from scipy import stats
from torch.nn import functional

import npujax
from against_cpu import assert_close

N = 20_000


def empty(dtype=torch.float32):
    return torch.empty(N, dtype=dtype, device="npu")


def full(value):
    return torch.full((N,), value).npu()


def complex_normal():
    with npujax.configure(chip="ideal"):  # No card draws complex numbers.
        return empty(torch.complex64).normal_().imag


CONTINUOUS = {
    "uniform": (lambda: empty().uniform_(-2, 3), stats.uniform(-2, 5)),
    "normal": (lambda: empty().normal_(1, 2), stats.norm(1, 2)),
    "normal of tensors": (lambda: torch.normal(full(1.0), full(2.0)), stats.norm(1, 2)),
    "complex normal": (complex_normal, stats.norm(0, math.sqrt(0.5))),
    "exponential": (lambda: empty().exponential_(4), stats.expon(0, 0.25)),
    "cauchy": (lambda: empty().cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda: empty().log_normal_(0, 0.5), stats.lognorm(0.5)),
    "gamma": (lambda: torch._standard_gamma(full(3.0)), stats.gamma(3)),
    "gamma below 1": (lambda: torch._standard_gamma(full(0.3)), stats.gamma(0.3)),
    "dirichlet": (
        lambda: torch._sample_dirichlet(torch.tensor([[2, 0.5]] * N).npu())[:, 0],
        stats.beta(2, 0.5),
    ),
    "rrelu": (lambda: functional.rrelu(full(-1.0), 0.1, 0.4, training=True), stats.uniform(-0.4, 0.3)),
}
WEIGHTS = torch.tensor([0.0, 1, 0, 2, 5, 0])
CATEGORICAL = stats.rv_discrete(values=(range(6), WEIGHTS.numpy() / 8))
DISCRETE = {
    "bernoulli": (lambda: empty(torch.int64).bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli of a tensor": (lambda: full(0.8).bernoulli(), stats.bernoulli(0.8)),
    "randint": (lambda: torch.randint(-3, 7, (N,), device="npu"), stats.randint(-3, 7)),
    "random_": (lambda: empty(torch.uint8).random_(), stats.randint(0, 255)),
    "geometric": (lambda: empty(torch.int32).geometric_(0.2), stats.geom(0.2)),
    "poisson": (lambda: torch.poisson(full(4.0)), stats.poisson(4)),
    "large poisson": (lambda: torch.poisson(full(1e6)), stats.poisson(1e6)),
    "binomial": (lambda: torch.binomial(full(50.0), full(0.4)), stats.binom(50, 0.4)),
    "with replacement": (lambda: WEIGHTS.npu().multinomial(N, True), CATEGORICAL),
    "without replacement": (lambda: WEIGHTS.expand(N, 6).npu().multinomial(2)[:, 0], CATEGORICAL),
    "dropout": (lambda: functional.dropout(full(0.75), 0.25), stats.bernoulli(0.75)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distribution(name):
    draw, law = CONTINUOUS[name]
    assert stats.kstest(draw().cpu().numpy(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distribution(name):
    draw, law = DISCRETE[name]
    values, counts = draw().cpu().double().round(decimals=4).unique(return_counts=True)
    assert law.pmf(values.numpy()).all()
    assert abs(counts.cumsum(0).numpy() / N - law.cdf(values.numpy())).max() < 2 / math.sqrt(N)


def test_neighbours_calls_and_seeds_are_uncorrelated():
    first, second = (empty().uniform_().cpu() for _ in range(2))
    torch.manual_seed(1)
    rows = torch.stack([first, first.roll(1), second, second.roll(1), empty().uniform_().cpu()])
    assert (rows.corrcoef() - torch.eye(5)).abs().max() < 4 / math.sqrt(N)


def test_a_seed_gives_the_same_numbers_in_both_modes():
    def draws(mode):
        torch.manual_seed(7)
        with npujax.configure(mode=mode):
            x = torch.randn(99, device="npu")
            return x, torch.rand_like(x), functional.dropout(x), torch.randperm(9, device="npu")

    assert_close(draws("graph"), draws("eager"), exact=True)


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_a_seed_gives_the_same_numbers_whatever_runs_with_the_draw(name):
    """The work around the draw decides how hard its program is optimised."""
    draw, _ = (CONTINUOUS | DISCRETE)[name]

    def draw_beside(work):
        torch.manual_seed(7)
        _held = work()
        return draw().cpu()

    def many_small_ops():
        return [getattr(torch, op)(torch.ones(size).npu()) for op in ("abs", "neg") for size in range(1, 30)]

    alone = draw_beside(lambda: None)
    assert_close(draw_beside(many_small_ops), alone, exact=True)
    assert_close(draw_beside(lambda: torch.ones(200_000).npu().neg()), alone, exact=True)


def test_a_positional_generator_is_honoured():
    draws = [torch._standard_gamma(full(3.0), torch.Generator().manual_seed(1)) for _ in range(2)]
    assert_close(*draws, exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_stays_below_the_upper_bound(dtype):
    assert empty(dtype).uniform_().cpu().max() < 1
    assert empty(dtype).random_(0, 4096).cpu().max() < 4096


def test_the_whole_range_of_int64():
    drawn = empty(torch.int64).random_(-(2**63), None).cpu()
    assert drawn.min() < -(2**62) and drawn.max() > 2**62


def test_randperm_is_a_permutation():
    order = torch.randperm(100, device="npu").tolist()
    assert sorted(order) == list(range(100)) != order


@pytest.mark.parametrize("op", [functional.dropout, lambda x: functional.rrelu(x, training=True)])
def test_the_gradient_uses_the_forward_draw(op):
    x = torch.randn(50).npu().requires_grad_()
    y = op(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_reparameterised_gradients():
    """Against their definitions, since the CPU's are approximations that are good to three digits."""
    x, alpha = torch.tensor([0.1, 0.5, 0.9]), torch.tensor([0.5, 2.0, 7.0])
    above, below = (stats.gamma.cdf(x.double(), alpha.double() + step) for step in (1e-5, -1e-5))
    expected = torch.tensor((below - above) / 2e-5 / stats.gamma.pdf(x, alpha)).float()
    assert_close(torch._standard_gamma_grad(alpha.npu(), x.npu()), expected)
    # For Beta(a, 1) the cdf is x ** a.
    assert_close(
        torch._dirichlet_grad(x.npu(), alpha.npu(), (alpha + 1).npu()), -x * x.log() / alpha / (1 - x)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(1, 0),
        lambda x: x.half().uniform_(0, 1e6),
        lambda x: x.long().exponential_(),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.bernoulli(),
        lambda x: x.random_(3, 3),
        lambda x: x.byte().random_(0, 300),
        lambda x: x.multinomial(1),
        lambda x: (x * 0).multinomial(2, True),
        lambda x: torch.normal(x, x),
        lambda x: torch.poisson(x),
        lambda x: torch.randperm(5000, dtype=torch.half, device=x.device),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_bad_arguments(call, device):
    with pytest.raises(RuntimeError):
        call(torch.tensor([-1.0, 2.0]).to(device)).cpu()


@pytest.mark.parametrize(("chip", "largest"), [("Ascend910B3", 0), ("Ascend950", 1), ("ideal", 1)])
def test_a_card_never_draws_the_largest_value_of_a_dtype(chip, largest):
    with npujax.configure(chip=chip):
        assert empty(torch.bool).random_().cpu().max() == largest


def test_a_card_draws_normal_integers():
    drawn = empty(torch.int32).normal_(1000, 50).cpu().double()
    assert abs(drawn.mean() - 999.5) < 2 and abs(drawn.std() - 50) < 2
    with npujax.configure(chip="ideal"), pytest.raises(NotImplementedError, match="floating-point"):
        empty(torch.int32).normal_()
