"""Recurrent cells, and a layer as one loop, so that compile time does not grow with the sequence.

A cell starts from its gates' matrix products, and its workspace carries what its backward op needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.nn import sigmoid
from torch import Tensor

from npujax.lowering.registry import lowering
from npujax.precision import Precision


def _gates(products: Array, bias: Array | None, state: Array, count: int) -> list[Array]:
    if state.ndim != 2 or products.shape != (len(state), count * state.shape[1]):
        raise RuntimeError(f"gates of size {list(products.shape)} do not fit a state of {list(state.shape)}")
    if bias is not None and bias.shape != products.shape[1:]:
        raise RuntimeError(f"a bias of size {list(bias.shape)} does not fit gates of {list(products.shape)}")
    return jnp.split(products if bias is None else products + bias, count, 1)


@lowering("_thnn_fused_lstm_cell", meta=False)
def lstm_cell(
    from_input: Array, from_hidden: Array, cell: Array, input_bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, Array, Array]:
    halves = _gates(from_input, input_bias, cell, 4), _gates(from_hidden, hidden_bias, cell, 4)
    i, f, g, o = map(jnp.add, *halves)
    i, f, g, o = sigmoid(i), sigmoid(f), jnp.tanh(g), sigmoid(o)
    cell = f * cell + i * g
    return o * jnp.tanh(cell), cell, jnp.concatenate([i, f, g, o], 1)


@lowering("_thnn_fused_lstm_cell_backward_impl", meta=False)
def lstm_cell_backward(
    grad_hidden: Array | None, grad_cell: Array | None, old: Array, new: Array, workspace: Array, biased: bool
) -> tuple[Array, Array, Array | None]:
    i, f, g, o = jnp.split(workspace, 4, 1)
    dh, dc = (0.0 if grad is None else grad for grad in (grad_hidden, grad_cell))
    squashed = jnp.tanh(new)
    dc = dc + dh * o * (1 - squashed * squashed)
    parts = [dc * g * i * (1 - i), dc * old * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
    gates = jnp.concatenate(parts, 1)
    return gates, dc * f, gates.sum(0) if biased else None


@lowering("_thnn_fused_gru_cell", meta=False)
def gru_cell(
    from_input: Array, from_hidden: Array, hidden: Array, input_bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, Array]:
    input_r, input_z, input_n = _gates(from_input, input_bias, hidden, 3)
    hidden_r, hidden_z, hidden_n = _gates(from_hidden, hidden_bias, hidden, 3)
    r, z = sigmoid(input_r + hidden_r), sigmoid(input_z + hidden_z)
    n = jnp.tanh(input_n + r * hidden_n)
    return n + z * (hidden - n), jnp.concatenate([r, z, n, hidden, hidden_n], 1)


@lowering("_thnn_fused_gru_cell_backward", meta=False)
def gru_cell_backward(grad: Array, workspace: Array, biased: bool) -> tuple[Array | None, ...]:
    r, z, n, hidden, hidden_n = jnp.split(workspace, 5, 1)
    dn = grad * (1 - z) * (1 - n * n)
    shared = [dn * hidden_n * r * (1 - r), grad * (hidden - n) * z * (1 - z)]
    gates = jnp.concatenate([*shared, dn], 1), jnp.concatenate([*shared, dn * r], 1)
    return *gates, grad * z, *(side.sum(0) if biased else None for side in gates)


def _layer(kind: str, reverse: bool, live: Array | None, tensors: Sequence[Array]) -> list[Array]:
    """From the input, the initial states and the parameters, to the output and the final states."""
    count = 2 if kind == "lstm" else 1
    x, initial, (w_input, w_hidden, *rest) = tensors[0], list(tensors[1 : 1 + count]), tensors[1 + count :]
    projection = rest.pop() if len(rest) % 2 else None
    b_input, b_hidden = rest or (0.0, 0.0)

    def advance(from_input: Array, hidden: Array, *cell: Array) -> list[Array]:
        from_hidden = hidden @ w_hidden.T + b_hidden
        if kind == "lstm":
            hidden, new_cell, _ = lstm_cell(from_input, from_hidden, cell[0], None, None)
            return [hidden if projection is None else hidden @ projection.T, new_cell]
        if kind == "gru":
            return [gru_cell(from_input, from_hidden, hidden, None, None)[0]]
        return [(jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(from_input + from_hidden)]

    def step(states: list[Array], inputs: tuple[Array, Array | None]) -> tuple[list[Array], Array]:
        from_input, running = inputs
        new = advance(from_input, *states)
        if running is not None:
            new = [jnp.where(running[:, None], *pair) for pair in zip(new, states)]
        return new, new[0]

    final, output = lax.scan(step, initial, (x @ w_input.T + b_input, live), reverse=reverse)
    return [output, *final]


def _results_like(tensors: list[Tensor], kind: str, primals: list[int]) -> list[Tensor]:
    if primals:
        return [x.new_empty(x.shape) for x in tensors[: primals[-1]]]
    x, *states = tensors[: 3 if kind == "lstm" else 2]
    return [x.new_empty((x.shape[0], *states[0].shape)), *(state.new_empty(state.shape) for state in states)]


def _gradients(
    cotangents: Any, wanted: Any, /, tensors: Any, primals: list[int], **options: Any
) -> list[Tensor]:
    found = torch.ops.npujax.recurrence(
        [*tensors, *cotangents.values()], **options, primals=[*primals, len(tensors)]
    )
    return [found[index] for _, index in wanted]


@lowering(
    schema="npujax::recurrence(Tensor[] tensors, Tensor? live, str kind, bool reverse, int[] primals) -> Tensor[]",
    grad=_gradients,
    meta=_results_like,
    precision=Precision.MATMUL,
)
def recurrence(
    tensors: Sequence[Array], live: Array | None, kind: str, reverse: bool, primals: Sequence[int]
) -> list[Array]:
    """One direction of one layer, or a derivative of it. `live` marks the steps that each sequence has.

    Each number in `primals` takes a further vector-Jacobian product: that many of the tensors are the
    arguments of the function so far, and the others are cotangents for its results.
    """

    def pulled_back(fn: Callable[..., list[Array]], count: int) -> Callable[..., list[Array]]:
        return lambda *xs: list(jax.vjp(fn, *xs[:count])[1](list(xs[count:])))

    return functools.reduce(pulled_back, primals, lambda *xs: _layer(kind, reverse, live, xs))(*tensors)
