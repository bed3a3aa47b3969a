"""The spellings of the norms, and the dtypes and strides of what they return.

A chip saves fp32 statistics for the backward op, as torch.compile expects of an accelerator. The CPU,
which the ideal chip follows, saves them in the parameters' dtype, and none for a batch norm in inference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.backend import schema
from npujax.config import chips, settings
from npujax.dispatch import mutation, routes
from npujax.dispatch.calls import run
from npujax.dispatch.routes import handler

aten = torch.ops.aten


def _follows_cpu() -> bool:
    return settings.current().chip is chips.IDEAL


def _strided_as(x: Tensor, y: Tensor | None) -> Any:
    """Norms over channels keep a channels-last input's memory format."""
    if y is None or x.ndim not in (4, 5) or x.is_contiguous() or not x.movedim(1, -1).is_contiguous():
        return y
    return y.movedim(1, -1).contiguous().movedim(-1, 1)  # A chip refuses the memory format by name.


def _typed_as(candidates: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> list[Any]:
    """The results in the dtype of the first candidate that is there."""
    dtype = next(x.dtype for x in candidates if x is not None)
    return [x if x is None or x.dtype is dtype else x.to(dtype) for x in results]


@handler("native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    op: OpOverload,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    tensors = (x, weight, bias, mean, var)
    if training:
        y, *saved = run(aten.native_batch_norm.default, *tensors, True, momentum, eps)
    elif mean is None:
        raise RuntimeError(f"{op.name()}: running_mean and running_var must be defined in evaluation mode")
    else:
        y, *saved = run(aten._native_batch_norm_legit_no_training.default, *tensors, momentum, eps)
    if _follows_cpu():
        saved = _typed_as((weight, bias, mean, x), saved if training else [s.new_empty(0) for s in saved])
    return _strided_as(x, y), *saved


@handler("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(op: OpOverload, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return batch_norm(op, x, weight, bias, None, None, *options)


@handler("_native_batch_norm_legit_no_training")
def batch_norm_inference(op: OpOverload, *args: Any) -> Any:
    x, weight, bias, mean, var, momentum, eps = args
    return batch_norm(op, x, weight, bias, mean, var, False, momentum, eps)


@handler("_batch_norm_with_update", "_batch_norm_no_update")
def batch_norm_with_reserve(op: OpOverload, *args: Any) -> Any:
    x, weight, bias, mean, var, momentum, eps = args
    results = batch_norm(op, x, weight, bias, mean, var, op._schema.is_mutable, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


@handler("_native_batch_norm_legit.out", "_batch_norm_with_update.out")
def batch_norm_out(op: OpOverload, *args: Any, **outs: Tensor) -> tuple[Tensor, ...]:
    """These `out=` forms mirror ops that mutate, and so are not derived as others are."""
    targets = tuple(outs[name] for name in schema.out_names(op))
    mutation.store(op.name(), targets, op.overloadpacket.default(*args), resizing=True)
    return targets


@handler("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(op: OpOverload, grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    grad_x, *others = run(aten.native_batch_norm_backward.default, grad, x, weight, *rest[:7])
    return _strided_as(x, grad_x), *_typed_as((weight, x), others)


@handler("batch_norm_update_stats")
def batch_norm_update_stats(op: OpOverload, x: Tensor, mean: Tensor | None, *rest: Any) -> Any:
    results = run(op, x, mean, *rest)
    return tuple(_typed_as((mean, x), results)) if _follows_cpu() else results


@handler("batch_norm_backward_reduce")
def batch_norm_backward_reduce(op: OpOverload, *args: Any) -> Any:
    results = run(op, *args)
    return *results[:2], *_typed_as((args[4], args[2]), results[2:])


@handler("native_layer_norm")
def layer_norm(op: OpOverload, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    y, *saved = run(op, x, shape, weight, bias, eps)
    return y, *(_typed_as((weight, bias, x), saved) if _follows_cpu() else saved)


@handler("native_layer_norm_backward")
def layer_norm_backward(op: OpOverload, *args: Any) -> Any:
    _, x, *_, weight, bias, _ = args
    grad_x, *others = run(op, *args)
    return grad_x, *_typed_as((weight, bias, x), others)


@handler("native_group_norm")
def group_norm(op: OpOverload, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    y, *saved = run(op, x, weight, bias, *rest)
    return _strided_as(x, y), *_typed_as((weight, bias, x), saved)


@handler("native_group_norm_backward")
def group_norm_backward(op: OpOverload, grad: Tensor, x: Tensor, mean: Tensor, *rest: Any) -> Any:
    grad_x, *others = run(op, grad, x, mean, *rest)
    return _strided_as(x, grad_x), *_typed_as((mean,), others)


def rms_norm(op: OpOverload, *args: Any) -> Any:
    return run("npujax::rms_norm", *args)


# `handler` refuses composite ops, but this one has a derivative, which torch uses if a device has a kernel.
routes.HANDLERS[aten._fused_rms_norm.default] = rms_norm
