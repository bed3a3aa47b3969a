"""The ways to run a workload. Each gives a function that finishes one step and returns its result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[], Any]


def _step(run: Callable[..., Tensor], module: nn.Module, inputs: list[Tensor], training: bool) -> Step:
    if not training:
        return torch.no_grad()(lambda: run(*inputs))
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, eps=1e-4)  # fp16 has no 1e-8.
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def step() -> Tensor:
        loss = run(*inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.detach()

    return step


def on_cpu(module: nn.Module, inputs: list[Tensor], training: bool, *, compiled: bool = False) -> Step:
    return _step(torch.compile(module) if compiled else module, module, inputs, training)


def on_cpu_in_fp32(module: nn.Module, inputs: list[Tensor], training: bool) -> Step:
    return on_cpu(module.float(), [x.float() for x in inputs], training)


def on_npu(
    module: nn.Module, inputs: list[Tensor], training: bool, *, mode: str, chip: str | None = None
) -> Step:
    import npujax

    npujax.configure(mode="eager" if mode == "eager" else "graph", chip=chip, fallback="error")
    module.to("npu")
    run = torch.compile(module, backend="npu") if mode == "compile" else module
    step = _step(run, module, [x.to("npu") for x in inputs], training)

    def finished() -> Tensor:
        result = step()
        torch.npu.synchronize()
        return result

    return finished


def on_torchax(module: nn.Module, inputs: list[Tensor], training: bool, *, jitted: bool) -> Step:
    import torchax
    from torchax.interop import JittableModule

    torchax.enable_globally()
    module.to("jax")
    step = _step(
        JittableModule(module) if jitted else module, module, [x.to("jax") for x in inputs], training
    )
    return lambda: step().jax().block_until_ready()


CONTENDERS: dict[str, Callable[..., Step]] = {
    "torch eager": on_cpu,
    "torch fp32": on_cpu_in_fp32,
    "Inductor": functools.partial(on_cpu, compiled=True),
    "torchax jit": functools.partial(on_torchax, jitted=True),
    "torchax eager": functools.partial(on_torchax, jitted=False),
    "npu compile": functools.partial(on_npu, mode="compile"),
    "npu graph": functools.partial(on_npu, mode="graph"),
    "npu eager": functools.partial(on_npu, mode="eager"),
    "npu ideal": functools.partial(on_npu, mode="graph", chip="ideal"),
}
