"""`npujax demo`: one small fp16 network on torch CPU, npu eager and npu graph."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import npujax
from npujax.formats.ids import Format

TOLERANCE = 5e-3
"""Relative to the largest output: a few units in the last place of fp16."""


def _network() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()),
        *(nn.Linear(1024, 256), nn.GELU(), nn.Linear(256, 10)),
    )


def _timed(run: Callable[[], Tensor]) -> tuple[Tensor, float, float]:
    """The result, and the milliseconds of the first call and of a typical later one."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        result = run().cpu()
        times.append((time.perf_counter() - start) * 1e3)
    return result, times[0], statistics.median(times[1:])


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    model, images = _network().half(), torch.randn(8, 3, 32, 32).half()
    reference = copy.deepcopy(model).float()(images.float())

    on_npu: Any = copy.deepcopy(model).to("npu")
    packed = images.to("npu").npu_format_cast(Format.NC1HWC0)  # type: ignore[attr-defined]
    weight = on_npu[-3].weight.npu_format_cast_(Format.FRACTAL_NZ)
    for name, tensor, format_ in (("input", packed, Format.NC1HWC0), ("weight", weight, Format.FRACTAL_NZ)):
        print(
            f"{name:<7}{list(tensor.shape)} is stored in {format_} as {list(npujax.physical(tensor).shape)}"
        )

    print(f"\n{'':<11}{'error vs fp32':>14}{'first call':>14}{'warm':>12}")
    matched = True
    for name, mode, run in (
        ("torch CPU", None, lambda: model(images)),
        ("npu eager", "eager", lambda: on_npu(packed)),
        ("npu graph", "graph", lambda: on_npu(packed)),
    ):
        with npujax.configure(mode=mode, fallback="error"):
            result, first, warm = _timed(run)
        error = ((result.float() - reference).abs().max() / reference.abs().max()).item()
        matched &= error <= TOLERANCE
        print(f"{name:<11}{error:>14.1e}{first:>11.1f} ms{warm:>9.1f} ms")
    print(
        f"\n{'All match' if matched else 'MISMATCH: not all are'} within {TOLERANCE:.0e} of the largest output."
    )
    return 0 if matched else 1
