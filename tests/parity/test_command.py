import io
import json
import sys
import textwrap

import pytest

from npujax import cli
from npujax.parity import script
from npujax.parity.records import Row, Site
from npujax.runtime.recorder import recorder

SQUARE = """
    import sys, torch, torch_npu
    x = torch.full((4,), float(sys.argv[1])).half().npu()
    print(torch.npu.get_device_name(), (x * x).tolist()[0])
"""


@pytest.fixture
def compare(tmp_path):
    def run(source, *arguments, options=()):
        (path := tmp_path / "my script.py").write_text(textwrap.dedent(source))
        outputs = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
        code = cli.main(["compare", *options, *outputs, str(path), *arguments])
        assert "<table>" in (tmp_path / "r.html").read_text()
        return code, json.loads((tmp_path / "r.json").read_text())["runs"][0]

    yield run
    recorder.overflow_flag(clear=True)


def test_parity_exits_with_0(compare, capsys):
    argv = sys.argv
    code, run = compare(SQUARE, "3", "--json", "the script's own")
    assert (code, run["finding"]) == (0, None) and sys.argv is argv
    assert capsys.readouterr().out.startswith("Ascend910B3 9.0\nPASS")


def test_divergence_exits_with_1(compare, capsys):
    code, run = compare(SQUARE, "300", options=["--chip", "Ascend910A"])
    assert (code, run["finding"]["kind"], run["finding"]["row"]["site"]["line"]) == (1, "saturation", 4)
    assert capsys.readouterr().out.startswith("Ascend910A 65504.0\nFAIL")


@pytest.mark.parametrize("ending", ["raise KeyError('k')", "sys.exit(3)"])
def test_a_script_that_fails_exits_with_2_and_keeps_its_report(compare, ending):
    code, run = compare(f"{SQUARE}\n    {ending}", "3")
    assert (code, run["finding"]["kind"]) == (2, "error")
    assert [row["op"] for row in run["ops"]] == ["aten::mul.Tensor"]


def test_the_overflow_with_which_a_grad_scaler_finds_its_scale_is_no_fault(compare):
    code, run = compare("""
        import torch, torch_npu
        model = torch.nn.Linear(4, 4).npu()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.npu.amp.GradScaler(2.0**16)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("npu"):
                loss = model(torch.ones(1, 4).npu()).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert code == 0 and "rescaled" in [row["status"] for row in run["ops"]]


@pytest.mark.parametrize(
    "arguments", [["absent.py"], ["--chip", "H100", __file__], ["--html", "absent/r.html", __file__], []]
)
def test_usage_errors_exit_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        cli.main(["compare", *arguments])
    assert caught.value.code == 2


def test_progress_is_redrawn_on_a_terminal(monkeypatch):
    out, clock = io.StringIO(), iter(range(3))
    out.isatty = lambda: True
    with monkeypatch.context() as patch:
        patch.setattr(script.time, "monotonic", lambda: next(clock))
        script.Progress(out)(Row(41, "aten::mm", Site("net.fc"), (), (), "wrong"))
    assert out.getvalue() == "\x1b[Knpujax compare: 42 ops in 1 s, 1 fault, at net.fc\r"
