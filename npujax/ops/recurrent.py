"""LSTM, GRU and RNN layers. torch would unroll them, and a program would then grow with its sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.dispatch.calls import run
from npujax.dispatch.routes import handler
from npujax.ops.composites import library, whole

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

library.define(
    "recurrence(Tensor[] tensors, Tensor? live, str kind, bool reverse, int[] primals) -> Tensor[]"
)


@handler("npujax::recurrence")
def recurrence(op: OpOverload, *args: Any) -> Any:
    return run(op.name(), *args)


def _results_like(tensors: list[Tensor], live: Any, kind: str, reverse: bool, primals: list[int]) -> Any:
    if primals:
        return [x.new_empty(x.shape) for x in tensors[: primals[-1]]]
    x, *states = tensors[: 3 if kind == "lstm" else 2]
    return [x.new_empty((x.shape[0], *states[0].shape)), *(state.new_empty(state.shape) for state in states)]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, live, *ctx.options = inputs
    ctx.save_for_backward(*tensors, live)


def _derivative(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    (*tensors, live), (kind, reverse, primals) = ctx.saved_tensors, ctx.options
    gradients = torch.ops.npujax.recurrence([*tensors, *grads], live, kind, reverse, [*primals, len(tensors)])
    return gradients, None, None, None, None if primals else []  # torch takes [] for a list of tensors.


library.impl("recurrence", _results_like, "Meta")
torch.library.register_autograd("npujax::recurrence", _derivative, setup_context=_save, lib=library)


def _stacked(
    kind: str,
    x: Tensor,
    live: Tensor | None,
    initial: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> Any:
    """The output and the final states, for an input whose first axis is time."""
    states = [initial] if isinstance(initial, Tensor) else list(initial)
    if torch.is_autocast_enabled("npu") and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype("npu")
        x, states, params = x.to(dtype), [s.to(dtype) for s in states], [p.to(dtype) for p in params]
    alike = all(t.dtype is x.dtype and t.device == x.device for t in (*states, *params))
    directions = 2 if bidirectional else 1
    if not (alike and x.is_floating_point() and x.ndim == 3 and x.numel()):
        return NotImplemented
    if any(state.shape[:-1] != (layers * directions, x.shape[1]) for state in states):
        return NotImplemented
    each, finals = len(params) // (layers * directions), []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            tensors = [x, *(state[i] for state in states), *params[i * each : (i + 1) * each]]
            output, *final = torch.ops.npujax.recurrence(tensors, live, kind, bool(i % directions), [])
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals))


@whole(*(f"{kind}.input" for kind in _KINDS))
def padded(op: OpOverload, x: Tensor, *args: Any) -> Any:
    *options, batch_first = args
    results = _stacked(op._opname, x.transpose(0, 1) if batch_first else x, None, *options)
    if results is NotImplemented or not batch_first:
        return results
    return results[0].transpose(0, 1), *results[1:]


@whole(*(f"{kind}.data" for kind in _KINDS))
def packed(op: OpOverload, data: Tensor, batch_sizes: Tensor, *options: Any) -> Any:
    """Pad, and let a sequence that is not running keep its state. `batch_sizes` is always on the CPU."""
    if not (batch_sizes.is_cpu and batch_sizes.numel()):
        return NotImplemented
    live = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    places = live.flatten().nonzero().flatten().to(data.device)
    x = data.new_zeros(live.numel(), data.shape[-1]).index_copy(0, places, data).unflatten(0, live.shape)
    results = _stacked(op._opname, x, live.to(data.device), *options)
    if results is NotImplemented:
        return results
    return results[0].flatten(0, 1).index_select(0, places), *results[1:]
