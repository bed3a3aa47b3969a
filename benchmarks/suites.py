"""What a test suite does with a model: small sizes, many shapes, and each of them once.

`python -m benchmarks.suites DEVICE NAME` runs one, and prints its seconds, its compiles and a checksum as JSON.
It uses only public names, so that it also runs on an earlier release.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

Job = Callable[[], list[Tensor]]

SHAPES = ((2, 7), (3, 12), (1, 20))
_DECODER = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def _llama(layers: int = 2) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **_DECODER))


def _moe(layers: int = 2) -> Any:
    config = transformers.MixtralConfig(num_hidden_layers=layers, num_local_experts=4, **_DECODER)
    return transformers.MixtralForCausalLM(config)


def _t5(layers: int = 2) -> Any:
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4}
    config = transformers.T5Config(num_layers=layers, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def _resnet(layers: int = 2) -> Any:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [layers] * 2, "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10, **sizes))


MODELS = {"llama": _llama, "t5": _t5, "moe": _moe, "resnet": _resnet}


def _step(model: Any, batch: int, length: int) -> list[Tensor]:
    if model.main_input_name == "pixel_values":
        inputs, labels = torch.randn(batch, 3, 32 + length, 32 + length), torch.randint(10, (batch,))
    else:
        inputs = labels = torch.randint(128, (batch, length))
    model.zero_grad()
    loss = model(inputs.to(model.device), labels=labels.to(model.device)).loss
    loss.backward()
    return [loss.cpu(), next(model.parameters()).grad.cpu()]


def _generate(model: Any, tokens: int, beams: int = 1) -> list[Tensor]:
    prompt = torch.randint(3, 128, (1, 5)).to(model.device)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "num_beams": beams, "pad_token_id": 0}
    return [model.eval().generate(prompt, do_sample=False, **options).cpu()]


def suite(build: Callable[[], Any], device: str) -> Job:
    """Forward and backward at three shapes, and then greedy and beam search."""
    model = build().to(device)

    def job() -> list[Tensor]:
        results = [x for shape in SHAPES for x in _step(model, *shape)]
        return results + (_generate(model, 8) + _generate(model, 8, beams=2) if model.can_generate() else [])

    return job


def first_call(layers: int, build: Callable[[int], Any], device: str) -> Job:
    return functools.partial(_step, build(layers).to(device), *SHAPES[0])


def decoding(build: Callable[[], Any], device: str) -> Job:
    return functools.partial(_generate, build().to(device), 256)


def remedy(device: str) -> Job:
    """`npujax.compare` on an encoder of 110M parameters that overflows in fp16."""
    import npujax

    name = "google/flan-t5-base"
    model = transformers.T5EncoderModel.from_pretrained(name).half().eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)("The house is wonderful.", return_tensors="pt")

    def job() -> list[Tensor]:
        remedy = npujax.compare(model, ids.input_ids).remedy
        return [torch.tensor(len(remedy.modules))]

    return job


JOBS: dict[str, Callable[[str], Job]] = {"remedy": remedy}
for _name, _build in MODELS.items():
    JOBS[f"suite-{_name}"] = functools.partial(suite, _build)
    JOBS[f"decoding-{_name}"] = functools.partial(decoding, _build)
    JOBS |= {f"{n}-layers-{_name}": functools.partial(first_call, n, _build) for n in (2, 32)}


def main(device: str, name: str) -> None:
    torch.manual_seed(0)
    job = JOBS[name](device)
    start = time.perf_counter()
    results = job()
    answer = {"seconds": time.perf_counter() - start, "checksum": sum(x.abs().sum().item() for x in results)}
    if device == "npu":
        import npujax

        answer["compiles"] = npujax.metrics().compiles
    print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
