"""What each release stored still opens. `write.py` made the files, with that release installed."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch_npu

import npujax
from processes import run

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/names.txt"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_every_name_that_a_pickle_can_hold_is_found_in_a_new_process(folder):
    code = f"""
        import pickle
        for line in open({str(folder / "names.txt")!r}):
            module, name = line.strip().split(":")
            print(callable(pickle.loads(b"\\x80\\x04" + f"c{{module}}\\n{{name}}\\n.".encode())))
    """
    assert run(code).split() == ["True"] * len((folder / "names.txt").read_text().split())


def test_a_checkpoint_resumes(folder):
    saved = torch.load(folder / "checkpoint.pt")
    assert torch_npu.get_npu_format(saved["packed"]) is torch_npu.Format.FRACTAL_NZ
    assert saved["packed"].tolist() == [[0, 1, 2], [3, 4, 5]]
    torch.npu.set_rng_state(saved["rng"])
    assert torch.equal(torch.rand(3, device="npu"), saved["next draw"])
    (scaler := torch.npu.amp.GradScaler()).load_state_dict(saved["scaler"])
    assert scaler.get_scale() == 8

    def stepped(weight, steps, state=None):
        optimizer = torch_npu.optim.NpuFusedLamb([weight.requires_grad_()], lr=0.1)
        if state is not None:
            optimizer.load_state_dict(state)
        for _ in range(steps):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        return weight

    resumed = stepped(saved["weight"], 1, saved["optimizer"])
    torch.testing.assert_close(resumed, stepped(torch.arange(6.0).view(2, 3).npu(), 2))


def test_objects_load_under_the_same_safe_globals(folder):
    allowed = [type(torch.Generator("npu")), torch.npu.CubeMathType, torch_npu.Format]
    with torch.serialization.safe_globals(allowed):
        generator, *options = torch.load(folder / "objects.pt")
    assert (generator.initial_seed(), generator.get_offset(), generator.device.type) == (7, 3, "npu")
    assert options[0] is torch.npu.CubeMathType.USE_HF32 and options[1] is torch_npu.Format.NC1HWC0


def test_a_pickled_module_runs_with_its_remedy(folder):
    model, optimizer = torch.load(folder / "module.pt", weights_only=False)
    assert model.cast is torch_npu.npu_format_cast and (model[1].p, model[2].drop_prob) == (0.25, 0.5)
    assert model(torch.tensor([[1.0, 2.0]]).half().npu()).round().tolist() == [[-1, 1]]
    assert type(optimizer) is torch_npu.optim.NpuFusedAdamW
    assert optimizer.param_groups[0]["params"][0] is model[0].weight


def test_a_report_opens_and_its_json_is_still_the_format(folder):
    report, metrics = pickle.loads((folder / "report.pkl").read_bytes())
    assert json.loads(report.to_json()) == json.loads((folder / "report.json").read_text())
    assert report.remedy.modules == ("3", "4") and "overflow" in report.to_html()
    assert type(metrics) is type(npujax.metrics()) and "compiles=" in repr(metrics)
