"""`python -m benchmarks.overheads`: recording, scaling, and memory over a long run."""

from __future__ import annotations

import math
import resource
import time
import timeit

import torch
from torch import nn

import npujax


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def recording() -> None:
    """The time until a call returns, which includes the checks but no computing."""
    x, q = torch.ones(8, 8).half().npu(), torch.ones(1, 2, 8, 64).half().npu()
    weight, row, layer = x.clone().requires_grad_(), x[0].clone(), nn.TransformerEncoderLayer(64, 2, 64).npu()
    tokens = torch.ones(8, 2, 64).npu()
    ops = {
        "x * x": lambda: x * x,
        "x + 1": lambda: x + 1,
        "x * weight": lambda: x * weight,
        "x @ x": lambda: x @ x,
        "x.t()": x.t,
        "linear": lambda: nn.functional.linear(x, weight, row),
        "layer_norm": lambda: nn.functional.layer_norm(x, [8], row, row),
        "attention": lambda: nn.functional.scaled_dot_product_attention(q, q, q),
        "npu_rms_norm": lambda: torch.ops.npu.npu_rms_norm(x, row),
        "npu_fusion_attention": lambda: torch.ops.npu.npu_fusion_attention(q, q, q, 2, "BNSD"),
        "a transformer layer and its backward": lambda: torch.autograd.grad(
            layer(tokens).sum(), list(layer.parameters())
        ),
    }
    best = dict.fromkeys(ops, math.inf)
    for _ in range(100):
        for name, op in ops.items():
            best[name] = min(best[name], timeit.timeit(op, number=10, timer=time.thread_time) / 10)
        torch.npu.synchronize()
    for name, seconds in best.items():
        print(f"recording {name}: {seconds * 1e6:.1f} µs")


def scaling() -> None:
    def run(ops: int, elements: int) -> str:
        x, times = torch.ones(elements).npu(), []
        for _ in range(4):
            start, y = time.perf_counter(), x
            for _ in range(ops // 2):
                y = y.abs() * 0.999
            torch.npu.synchronize()
            times.append(time.perf_counter() - start)
        return f"{ops} ops on {elements} elements: first {times[0]:.2f} s, warm {min(times) * 1e3:.1f} ms"

    # The large arrays take 128 MB and 1.28 GB, so that both lie beyond a CPU's caches.
    for ops, elements in ((200, 1000), (2000, 1000), (20, 32 * 10**6), (20, 32 * 10**7)):
        print(run(ops, elements))


def long_runs() -> None:
    x, start, before = torch.zeros(1 << 16).npu(), time.perf_counter(), _peak()
    for _ in range(50_000):
        x = x + 1
    print(
        f"50,000 ops, no read: {x[0].item():.0f} in {time.perf_counter() - start:.1f} s, +{_peak() - before:.0f} MB"
    )
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10)).to("npu")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 1001):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(torch.randn(32, 256).npu()), torch.randint(10, (32,)).npu()
        ).backward()
        optimizer.step()
        if step in (10, 1000):
            with open("/proc/self/statm") as pages:
                resident = int(pages.read().split()[1]) * resource.getpagesize() / 2**20
            print(
                f"training step {step}: {resident:.0f} MB resident, {npujax.metrics().compiles} compiles so far"
            )


if __name__ == "__main__":
    for measure in (recording, long_runs, scaling):
        measure()
