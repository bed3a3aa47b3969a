"""`python -m benchmarks.overheads`: recording, scaling, and memory over a long run."""

from __future__ import annotations

import resource
import time
import timeit

import torch
from torch import nn

import npujax


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def recording() -> None:
    x = torch.ones(8, 8).npu()
    for name, op in {
        "x * x": lambda: x * x,
        "x + 1": lambda: x + 1,
        "x @ x": lambda: x @ x,
        "x.t()": x.t,
    }.items():
        op()
        print(f"recording {name}: {min(timeit.repeat(op, number=200, repeat=15)) / 200 * 1e6:.1f} µs")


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

    for ops, elements in ((200, 1000), (2000, 1000), (20, 10**6), (20, 10**7)):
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
