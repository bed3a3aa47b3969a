import contextlib
import copy
import dataclasses
import inspect
import json
import math
import weakref
from html.parser import HTMLParser

import pytest
import torch
import torch_npu
from torch import nn
from torch.nn import functional as F

import npujax
from npujax.config import notices
from npujax.dispatch import calls
from npujax.lowering import registry, tracing
from npujax.parity.measures import measure
from npujax.parity.shadowing import shadow
from npujax.runtime import compiler, programs
from npujax.runtime.recorder import recorder
from npujax.testing import assert_parity

X = torch.linspace(-2, 2, 32).reshape(4, 8)


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle or nn.Tanh(), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.middle(self.first(x))
        return self.last(hidden)


def forget_programs():
    calls._plans.clear()
    tracing._traced.cache_clear()
    programs.compiled.cache_clear()
    programs._program.cache_clear()


@contextlib.contextmanager
def broken(name):
    """The op's lowering gives results that are 2% too large."""
    entry = registry.find(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.LOWERINGS, name, dataclasses.replace(entry, fn=lambda *a: entry.fn(*a) * 1.02))
        forget_programs()
        yield
    forget_programs()


def statuses(report):
    return [row.status for row in report.runs[0].ops]


def test_measures_are_msprobes():
    m = measure(torch.tensor([1.0, 2.004, 3.03, 4.0]), torch.tensor([1.0, 2.0, 3.0, 4.0]))
    assert (m.within_1_1000, m.within_5_1000) == (0.5, 0.75)
    assert (m.max_abs, m.max_rel) == pytest.approx((0.03, 0.01), rel=1e-4)
    assert measure(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 1.0])).cosine == pytest.approx(0.5**0.5)
    assert measure(torch.tensor([1 + 3 / 1024]).half(), torch.ones(1)).ulps == 3
    assert measure(torch.tensor([math.nan, math.inf]), torch.tensor([math.nan, 1.0])).nonfinite == 1
    assert measure(torch.tensor([2**60]), torch.tensor([2**60 + 1])).error > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_healthy_model_passes_and_backward_ops_name_their_forward_line(dtype):
    report = npujax.compare(Net().to(dtype), X.to(dtype), grad=True)
    assert report.passed, report
    (row,) = (row for row in report.runs[0].ops if row.op == "aten::tanh_backward")
    assert (row.site.module, row.site.backward, row.site.file) == ("middle", True, __file__)
    assert row.site.source == "hidden = self.middle(self.first(x))"
    assert {"output", "gradient of args[0]", "gradient of last.bias"} < {
        c.name for c in report.runs[0].outputs
    }


def test_the_callers_objects_and_random_state_stay_as_they_were():
    model, x = Net(nn.BatchNorm1d(8)), X.npu()
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), torch.npu.get_rng_state())

    def program(batch, *, scale):
        return {"y": [model(batch["x"][0].mul_(scale)) + torch.rand(8).to(batch["x"][0].device)]}

    report = npujax.compare(program, {"x": [x]}, kwargs={"scale": 2})
    assert report.passed, report
    assert "output['y'][0]" in [check.name for check in report.runs[0].outputs]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close((x.cpu(), torch.get_rng_state(), torch.npu.get_rng_state()), (X, *states))


def test_a_broken_lowering_is_the_one_op_blamed():
    with broken("aten::tanh"):
        report = npujax.compare(Net(), X)
    first, tanh, last = report.runs[0].ops
    assert (report.finding.kind, report.finding.row, report.finding.module) == ("wrong", tanh, "middle")
    assert statuses(report) == ["ok", "wrong", "downstream"]
    assert first.accumulated.l2 < 1e-6 and last.own.error < 1e-5 < 1e-3 < last.accumulated.l2


def test_a_fault_in_graph_mode_alone_is_traced_to_its_op(monkeypatch):
    def miscompile(graph):
        if any(op.name.startswith("aten::addmm") for op, _ in graph.nodes):
            nodes = [(op.replace(name=op.name.replace("tanh", "sin")), args) for op, args in graph.nodes]
            graph = type(graph)(graph.inputs, tuple(nodes), graph.outputs)
        return apply_policies(graph)

    apply_policies = compiler.apply_policies
    monkeypatch.setenv("NPUJAX_CACHE", "off")
    monkeypatch.setattr(compiler, "apply_policies", miscompile)
    forget_programs()
    try:
        report = npujax.compare(Net(), X)
    finally:
        forget_programs()
    assert (report.finding.kind, report.finding.row.op) == ("graph", "aten::tanh")
    assert set(statuses(report)) == {"ok"}


class Branching(nn.Module):
    def forward(self, x):
        if x.device.type == "npu":
            x = x * 1.05
        return x


@pytest.mark.parametrize("noise", [nn.Identity(), nn.Dropout(0.5)])
def test_a_wrong_device_branch_is_found_even_after_dropout(noise):
    finding = npujax.compare(Net(nn.Sequential(noise, Branching())).half(), X.half()).finding
    assert (finding.kind, finding.module, finding.row.site.source) == ("branch", "middle.1", "x = x * 1.05")


@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
        lambda x: x + torch.rand_like(x) if x.device.type == "npu" else x + torch.rand(8),
        lambda x: (x + torch.full_like(x, -math.inf).triu(1)).softmax(-1),
        lambda x: (x * 16 + torch.full_like(x, torch.finfo(x.dtype).min).triu(1) - 32).softmax(-1),
        lambda x: (x + torch.ones_like(x).triu(1) * -1e9).softmax(-1),
        lambda x: x.clamp(-60000, 60000) if x.dtype is torch.float16 else x,
        lambda x: x.npu().half().t()[1:].mul_(2).cpu(),
        lambda x: torch_npu.npu_format_cast(x, 29) * 2,
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
        lambda x: torch_npu.npu_rms_norm(x, x[0])[0],
    ],
)
@pytest.mark.filterwarnings("ignore:.*allow_internal_format")
def test_no_false_alarm(program):
    report = npujax.compare(program, X.half(), chips=["Ascend910B3", "Ascend910A"])
    assert report.passed, report


def test_inference_mode_shows_the_same_ops():
    model = Net()
    with torch.inference_mode():
        report = npujax.compare(model, X)
    assert [row.op for row in report.runs[0].ops] == ["aten::addmm", "aten::tanh", "aten::addmm"]


def test_hf32_error_is_expected():
    report = npujax.compare(nn.Conv2d(8, 8, 3), torch.randn(2, 8, 6, 6), chips=["Ascend910B3", "ideal"])
    (rounded,), (exact,) = (run.ops for run in report.runs)
    assert report.passed and (rounded.status, rounded.precision, exact.status) == ("expected", "HF32", "ok")
    assert exact.own.error < exact.limit < rounded.own.error


class Energy(nn.Module):
    def forward(self, x):
        large = x * 1000
        return (large * large / 1e6).to(x.dtype)


@pytest.mark.parametrize(("chip", "kind"), [("Ascend910B3", "overflow"), ("Ascend910A", "saturation")])
def test_an_overflow_gets_a_remedy_that_works(chip, kind):
    model = Net(Energy()).half()
    recorder.overflow_flag(clear=True)
    report = npujax.compare(model, X.half(), chips=chip)
    assert (report.finding.kind, report.remedy.modules) == (kind, ("middle",))
    assert report.finding.row.headroom < 1 and "large * large" in report.verdict
    expected = copy.deepcopy(model).float()(X)
    with npujax.configure(chip=chip):
        cured = report.remedy.apply(model).npu()(X.half().npu())
        assert not recorder.overflow_flag(clear=False)
    torch.testing.assert_close(cured.cpu().float(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("terminal", [True, False])
def test_the_search_for_a_remedy_shows_its_progress_at_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr(notices, "at_a_terminal", lambda: terminal)
    assert npujax.compare(Net(Energy()).half(), X.half()).remedy.modules == ("middle",)
    shown = capsys.readouterr().err
    assert ("trial 1" in shown, shown.endswith("\x1b[K")) == (terminal, terminal)


@pytest.mark.parametrize(
    ("program", "kind", "index"),
    [
        (lambda x: (x * 1e-9) * 2, "underflow", 0),
        (lambda x: (x * 1e-9) / (x * 1e-9), "nonfinite", 2),
        (lambda x: (x + 4000) - 4000, "drift", 1),
        (lambda x: (x.float().abs() * -1e5).half(), "overflow", 3),
        (lambda x: x.bfloat16() * 2 if x.is_cpu else x.double() @ x[0, :3], "error", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*float64")
def test_each_kind_of_fault_names_its_op(program, kind, index):
    finding = npujax.compare(program, X.half()).finding
    assert finding.kind == kind and index in (None, finding.row.index)


def test_twins_die_with_their_tensors(monkeypatch):
    made, write = [], shadow.Twins.write

    def spy(self, x, *args):
        write(self, x, *args)
        made.append(weakref.ref(self.find(x).flat))
        assert sum(ref() is not None for ref in made) <= 3

    def chain(x):
        for _ in range(20):
            x = x * 1.01
        return x

    monkeypatch.setattr(shadow.Twins, "write", spy)
    assert npujax.compare(chain, X.half()).passed and len(made) == 20


def test_reports_keep_the_users_text_as_text(tmp_path):
    name = '</td><script>alert("x")</script>\x1b[2J'
    model = nn.Sequential()
    model.add_module(name, Energy())
    report = npujax.compare(model, X.half())
    report.to_json(tmp_path / "r.json")
    data = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (data["format_version"], data["passed"], data["runs"][0]["finding"]["module"]) == (1, False, name)
    assert "\x1b" not in str(report)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(report.to_html())
    assert [tag for tag, _ in tags].count("script") == 1 and name.replace("\x1b", "\\x1b") in texts
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


@pytest.mark.filterwarnings("ignore:.*allow_internal_format")
def test_assert_parity_sweeps_and_fails_with_the_verdict():
    with pytest.raises(AssertionError) as caught:
        assert_parity(
            Energy(), X, dtypes=[torch.float32, torch.float16], formats=[torch_npu.Format.FRACTAL_NZ]
        )
    message = str(caught.value)
    assert message.startswith("With torch.float16, FRACTAL_NZ: FAIL on Ascend910B3: overflow in aten::mul")
    assert f"test_compare.py:{inspect.getsourcelines(Energy)[1] + 3}" in message


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: npujax.compare(X), TypeError, "a function or a module"),
        (lambda: npujax.compare(torch.neg, X, chips=["H100"]), ValueError, "H100"),
        (lambda: npujax.compare(torch.neg, X, chips=[]), ValueError, "empty"),
        (lambda: npujax.compare(torch.argmax, X, grad=True), ValueError, "no output depends"),
        (lambda: npujax.compare(torch.mm, X, X), RuntimeError, "cannot be multiplied"),
        (lambda: assert_parity(torch.neg, X, formats=[3]), ValueError, "NC1HWC0"),
        (lambda: assert_parity(torch.neg, X, dtypes=[torch.int8]), TypeError, "floating-point"),
    ],
)
def test_bad_calls_raise(call, error, match):
    with pytest.raises(error, match=match):
        call()
