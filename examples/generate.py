"""Text generation on the npu: `python examples/generate.py [MODEL]`."""

import sys

import torch
import torch_npu  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(
        name
    )


def complete(model, tokenizer, tokens=8, seed=None):
    """Greedy, or sampled if there is a seed."""
    if seed is not None:
        torch.manual_seed(seed)
    prompt = tokenizer("The best thing about a compiler is", return_tensors="pt").to(model.device)
    options = {
        "max_new_tokens": tokens,
        "do_sample": seed is not None,
        "pad_token_id": tokenizer.eos_token_id,
    }
    return model.generate(**prompt, **options)[0].tolist()


if __name__ == "__main__":
    model, tokenizer = load(sys.argv[1] if len(sys.argv) > 1 else MODELS[0])
    model.npu()
    print("greedy: ", tokenizer.decode(complete(model, tokenizer)))
    print("sampled:", tokenizer.decode(complete(model, tokenizer, seed=0)))
