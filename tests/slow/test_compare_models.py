import pytest
import torch
import transformers

import npujax


@pytest.mark.parametrize(("chip", "kind"), [("Ascend910B3", "overflow"), ("Ascend910A", "saturation")])
def test_flan_t5_overflows_in_block_6(chip, kind):
    name = "google/flan-t5-small"
    model = transformers.T5EncoderModel.from_pretrained(name).half()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("Translate to German: the house is wonderful.", return_tensors="pt")
    report = npujax.compare(model, kwargs=tokens, chips=[chip])
    assert (report.finding.kind, report.finding.module) == (kind, "encoder.block.6.layer.1.DenseReluDense.wo")
    assert report.finding.row.peak == pytest.approx(196_000, rel=0.01)
    assert npujax.compare(report.remedy.apply(model), kwargs=tokens, chips=[chip]).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bert_passes(dtype):
    name = "google-bert/bert-base-uncased"
    model = transformers.AutoModel.from_pretrained(name).to(dtype)
    texts = ["The house is wonderful.", "A longer sentence, so that the first one needs a mask."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    report = npujax.compare(model, kwargs=tokens)
    assert report.passed and "Note" not in report.verdict, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_resnet_passes(dtype):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").to(dtype)
    report = npujax.compare(model, torch.randn(2, 3, 64, 64, dtype=dtype))
    assert report.passed and "Note" not in report.verdict, report
