"""vLLM and vllm-ascend, unmodified, against transformers on the CPU. `make test-vllm` sets up their environment."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import torch
import transformers
from distributed.launching import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The capital of France is Paris, and the river that runs through it has been painted by many artists who came"
PROMPTS = [" ".join(STORY.split()[:n]) for n in (1, 2, 3, 5, 8, 12, 17, 21)]
SMALL = {
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": 16,
}
NEAR_TIE = 0.25
"""Two steps of bf16, for logits from 16 to 32."""


@contextlib.contextmanager
def running(*command):
    """Under `strict`, a finding fails the run."""
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
        "NPUJAX_CHECKS": "strict",
    }
    arguments = [sys.executable, "-m", "npujax", "run", *map(str, command)]
    with subprocess.Popen(arguments, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.terminate()


def generate(model, prompts, folder, **options):
    (file := folder / "tokens.json").write_text(json.dumps(prompts))
    script = Path(__file__).with_name("generate.py")
    with running(sys.executable, script, model, json.dumps(SMALL | options), file) as process:
        assert process.wait() == 0
    return json.loads(file.read_text())


def assert_greedy(model, prompts, completions, near_tie=NEAR_TIE):
    """Each token is the CPU's choice after the same tokens, or all but ties with it."""
    reference, ties = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), 0
    for prompt, tokens in zip(prompts, completions, strict=True):
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        gaps = logits.amax(1) - logits[range(12), tokens]
        assert gaps.max() <= near_tie, (prompt, tokens, gaps)
        for position in gaps.nonzero().flatten().tolist():
            print(f"A near-tie at token {position} after {len(prompt)}: {gaps[position]:.4f} below the best")
            ties += 1
    assert ties <= len(prompts)


@pytest.fixture(scope="module")
def prompts():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPTS).input_ids


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=len(tokenizer), num_key_value_heads=2, num_local_experts=4, head_dim=64, **sizes
    )
    for part in (transformers.MixtralForCausalLM(config).half(), tokenizer):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "moe")
    return folder


def test_real_weights_on_two_ranks(tmp_path):
    """vLLM cannot halve SmolLM2's nine heads."""
    model = "distilbert/distilgpt2"
    prompts = transformers.AutoTokenizer.from_pretrained(model)(PROMPTS).input_ids
    options = {"enforce_eager": True, "tensor_parallel_size": 2, "dtype": "float16"}
    assert_greedy(model, prompts, generate(model, prompts, tmp_path, **options))


@pytest.mark.parametrize("capture", [None, "FULL_DECODE_ONLY", "PIECEWISE"])
def test_generate(capture, prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUJAX_CACHE", str(tmp_path / "cache"))
    compilation = {"cudagraph_mode": capture, "cudagraph_capture_sizes": [8]}
    options = {"compilation_config": compilation} if capture else {"enforce_eager": True}
    assert_greedy(MODEL, prompts, generate(MODEL, prompts, tmp_path, **options))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixture_of_experts(moe, ranks, prompts, tmp_path):
    completions = generate(moe, prompts, tmp_path, enforce_eager=True, tensor_parallel_size=ranks)
    assert_greedy(moe, prompts, completions, near_tie=0.002)


def test_serve_to_the_openai_client(prompts):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    address = ("--host", "127.0.0.1", "--port", port := free_port())
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with running("vllm", "serve", MODEL, "--enforce-eager", *address, *options) as server:
        while True:
            assert server.poll() is None
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(2)
        extras = {"ignore_eos": True, "return_token_ids": True}
        answer = client.completions.create(
            model=MODEL, prompt=prompts, max_tokens=12, temperature=0, extra_body=extras
        )
    assert_greedy(MODEL, prompts, [choice.token_ids for choice in answer.choices])
