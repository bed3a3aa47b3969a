"""Fused optimizers and loss scaling: ops on lists of tensors, recorded as one node for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.config import settings
from npujax.dispatch.calls import run
from npujax.dispatch.define import composite, host
from npujax.runtime.recorder import recorder

Tensors = Sequence[Tensor]


def _step(
    name: str,
    params: Tensors,
    grads: Tensors,
    *states: Tensors,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    """An empty list of states is one that this configuration of the optimizer does without."""
    if len(grads) != len(params) or any(len(state) not in (0, len(params)) for state in states):
        raise RuntimeError(f"fused {name}: the lists of tensors must have the same length")
    for param, grad in zip(params, grads):
        if not param.is_floating_point() or param.shape != grad.shape:
            raise RuntimeError(f"fused {name}: needs floating-point parameters, and gradients of their sizes")
    for i, (param, grad) in enumerate(zip(params, grads)):
        if grad_scale is not None:
            run("npujax::unscale", grad, grad_scale, found_inf)
        own = (state[i] if state else None for state in states)
        run(f"npujax::{name}", param, grad, *own, found_inf=found_inf, **options)


@composite("_fused_adam_", "_fused_adamw_")
def adam(op: OpOverload, *lists: Tensors, amsgrad: bool, **options: Any) -> None:
    *common, peaks, steps = lists
    _step("adam", *(*common, peaks if amsgrad else (), steps), decoupled="adamw" in op.name(), **options)


@composite("_fused_sgd_", "_fused_adagrad_")
def descend(op: OpOverload, *lists: Tensors, **options: Any) -> None:
    _step(op._opname.removeprefix("_fused_").removesuffix("_"), *lists, **options)


def _check_single(op: OpOverload, dtype: torch.dtype, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.numel() != 1 or x.dtype is not dtype:
            raise RuntimeError(f"{op.name()}: {name} must be a 1-element tensor of {dtype}")


@host("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(op: OpOverload, grads: Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    _check_single(op, torch.float32, found_inf=found_inf, inv_scale=inv_scale)
    if not all(grad.is_floating_point() for grad in grads):
        raise NotImplementedError(f"{op.name()} is implemented only for floating-point gradients")
    if settings.current().saturate:  # No gradient is ever infinite, so Ascend reads only the flag.
        if recorder.overflow_flag(clear=True):
            found_inf.fill_(1)
        else:
            torch._foreach_mul_(list(grads), inv_scale.reshape(()))
        return
    for grad in grads:
        run("npujax::check_and_unscale", grad, found_inf, inv_scale)


@composite("_amp_update_scale_")
def update_scale(op: OpOverload, scale: Tensor, tracker: Tensor, found_inf: Tensor, *rule: float) -> Tensor:
    _check_single(op, torch.float32, current_scale=scale, found_inf=found_inf)
    _check_single(op, torch.int32, growth_tracker=tracker)
    run("npujax::update_scale", scale, tracker, found_inf, *rule)
    return scale
