import pytest
import torch
from torch.nn import functional as F

from against_cpu import assert_close, check
from npujax.runtime import compiler, executable, pieces, tiers
from npujax.runtime.recorder import recorder

UNARY = """abs acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 lgamma log log10
    log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt square tan tanh"""
ACTIVATIONS = "elu gelu hardsigmoid hardswish leaky_relu logsigmoid mish selu silu softplus"
POINTWISE = [
    *(getattr(torch, name) for name in UNARY.split()),
    *(getattr(F, name) for name in ACTIVATIONS.split()),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.lerp(x.flip(0), 0.3),
    lambda x: x.addcmul(x, x.flip(0), value=0.3),
    lambda x: x.add(x.flip(0), alpha=0.3),
    lambda x: (x**3, x**1.7, x / 0.3, x.atan2(x.flip(0))),
]


def tier(fn, *args):
    with recorder.observing() as runs:
        _held = fn(*(x.npu() for x in args))
    *_, (_, graph) = compiler.stages(runs[0].graph)
    return tiers.tier_of(graph)


def test_the_tier_follows_the_work():
    found = [tier(torch.sin, torch.ones(size)) for size in (100, 100_000, 1_000_000)]
    assert found == [tiers.Tier.UNOPTIMISED, tiers.Tier.QUICK, tiers.Tier.FULL]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_gives_the_same_result_in_every_tier(monkeypatch, dtype):
    monkeypatch.setenv("NPUJAX_CACHE", "off")
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).npu()
    unoptimised = [fn for fn in POINTWISE if tier(fn, x[:4].cpu()) is tiers.Tier.UNOPTIMISED]
    assert len(POINTWISE) // 2 < len(unoptimised) < len(POINTWISE)
    with recorder.observing() as runs:
        _held = [fn(x) for fn in unoptimised]
    results = []
    for forced in tiers.Tier:
        monkeypatch.setattr(tiers, "tier_of", lambda graph, forced=forced: forced)
        executable.build([program := executable.Program(runs[0].graph, (), recorder.executor.place(0))])
        results.append(
            [torch.tensor(y.astype("float32").__array__()) for y in program(runs[0].inputs).outputs]
        )
    assert_close(results[:2], results[1:], exact=True)


@pytest.mark.parametrize("size", [500, 20_000, 200_000])
def test_a_half_product_is_rounded_before_it_is_added_to(size):
    def fn(a, b, c):
        return a * b + c, c - a.square(), (a * b).neg().view(-1, 2) + c.view(-1, 2), a * 2 * b + c

    check(fn, *torch.randn(3, size).half(), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("size", [50_000, 150_000])
def test_functions_are_right_in_optimised_code_too(dtype, size, ideal):
    names = UNARY.split() if dtype.is_floating_point else ["acos", "asin", "atan", "atanh", "log", "sqrt"]
    x = torch.rand(size, dtype=dtype) * 0.8 + 0.1
    check(lambda x: [getattr(torch, name)(x) for name in [*names, "angle"]], x)


def test_random_inputs_do_not_raise_the_tier_of_a_light_model():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16).npu()
    with recorder.observing() as runs:
        _held = model(torch.randn(3, 2, 8, device="npu"))
    lowered = [list(compiler.stages(piece.graph))[-1][1] for piece in pieces.schedule(runs[0].graph).pieces]
    assert [tiers.tier_of(graph) for graph in lowered] == [tiers.Tier.QUICK, tiers.Tier.UNOPTIMISED]
