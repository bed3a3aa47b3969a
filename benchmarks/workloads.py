"""What is timed. Each workload is ordinary torch code that knows nothing of its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Function(nn.Module):
    def __init__(self, fn: Callable[..., Tensor], model: nn.Module | None = None) -> None:
        super().__init__()
        self.fn, self.model = fn, model

    def forward(self, *args: Tensor) -> Tensor:
        return self.fn(*args) if self.model is None else self.fn(self.model, *args)


def _ten_ops(x: Tensor, y: Tensor) -> Tensor:
    return (torch.relu((x * y + x) * 0.5 - y) * x + 1.0).tanh() * y - x


def chain() -> Built:
    return Function(_ten_ops), (torch.randn(2048, 2048), torch.randn(2048, 2048))


def baddbmm() -> Built:
    return Function(torch.baddbmm), (
        torch.rand(500, 40, 300),
        torch.rand(500, 40, 500),
        torch.rand(500, 500, 300),
    )


def bert() -> Built:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(num_hidden_layers=4))
    return Function(lambda m, ids: m(ids).last_hidden_state, model), (torch.randint(30000, (4, 128)),)


def _llama_config() -> Any:
    from transformers import LlamaConfig

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "vocab_size": 8000}
    return LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes)


def llama() -> Built:
    from transformers import LlamaModel

    model = LlamaModel(_llama_config())
    return Function(lambda m, ids: m(ids).last_hidden_state, model), (torch.randint(8000, (4, 128)),)


def resnet() -> Built:
    from transformers import ResNetConfig, ResNetForImageClassification

    model, images = ResNetForImageClassification(ResNetConfig(num_labels=1000)), torch.randn(4, 3, 224, 224)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        nn.init.constant_(norm.weight, 0.5)  # Keeps the untrained activations within fp16.
    return Function(lambda m, x: m(x).logits, model), (images,)


def train() -> Built:
    """The loss of the Llama with a language head. The contender adds the AdamW step."""
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM(_llama_config())
    return Function(lambda m, ids: m(ids, labels=ids).loss, model), (torch.randint(8000, (4, 128)),)


def generate() -> Built:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    prompt = AutoTokenizer.from_pretrained(name)("The history of the compiler begins", return_tensors="pt")
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 50256}
    model = AutoModelForCausalLM.from_pretrained(name)
    run = Function(lambda m, ids, mask: m.generate(ids, attention_mask=mask, **options), model)
    return run, (prompt.input_ids, prompt.attention_mask)


WORKLOADS = {fn.__name__: fn for fn in (chain, bert, llama, resnet, baddbmm, train, generate)}


def build(name: str, dtype: torch.dtype) -> Built:
    """The same weights and inputs in every process."""
    torch.manual_seed(0)
    module, inputs = WORKLOADS[name]()
    return module.eval().to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
