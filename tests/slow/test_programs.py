"""The programs in `examples/`, against the CPU. Fallbacks are errors, as in every test."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from processes import python, run

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_pipeline():
    classify = example("sentiment").classify
    on_npu, on_cpu = classify("npu"), classify("cpu")
    assert [result["label"] for result in on_npu] == [result["label"] for result in on_cpu]
    assert [result["score"] for result in on_npu] == pytest.approx([r["score"] for r in on_cpu], abs=1e-4)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_generate(name):
    program = example("generate")
    model, tokenizer = program.load(name)
    expected = program.complete(model, tokenizer, 4)
    assert program.complete(model.npu(), tokenizer, 4) == expected
    first, again, other = (program.complete(model, tokenizer, 4, seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_images(name):
    program = example("classify_image")
    image = program.draw_clock()
    labels = [program.label(name, image, "npu", dtype) for dtype in (torch.float32, torch.float16)]
    assert labels == [program.label(name, image, "cpu")] * 2


def test_trainer_learns_and_resumes(tmp_path):
    train = example("trainer").train
    whole = train(tmp_path / "whole")
    resumed = train(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-20"))
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert whole.model.device.type == "npu" and whole.accelerator.scaler is not None
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(
        resumed.model.cpu().state_dict(), whole.model.cpu().state_dict(), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("model", ["cnn", "Lstm"])
def test_200_steps(model, ideal):
    program = example("train")
    make_model = getattr(program, model)
    losses, memory = zip(*((loss, torch.npu.memory_allocated()) for loss in program.losses(make_model)))
    expected = list(program.losses(make_model, "cpu"))
    assert losses[:20] == pytest.approx(expected[:20], abs=1e-3)
    assert losses[-1] == pytest.approx(expected[-1], rel=0.05) and losses[-1] < losses[0]
    assert max(memory[2:]) <= memory[1]


def test_a_cuda_script():
    done = python(str(EXAMPLES / "cuda_script.py"), NPUJAX_FALLBACK="error")
    assert done.returncode == 0, done.stderr
    first, _, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first / 2 and done.stdout.endswith("on npu:0\n")


@pytest.mark.parametrize(("switch", "seen"), [("0", "True npu"), ("1", "False cpu")])
def test_disabling_gives_transformers_its_usual_behaviour(switch, seen, tmp_path):
    code = f"""
        from transformers import TrainingArguments, is_torch_npu_available
        print(is_torch_npu_available(), TrainingArguments({str(tmp_path)!r}).device.type)
    """
    assert run(code, NPUJAX_DISABLE=switch, CUDA_VISIBLE_DEVICES="") == seen
