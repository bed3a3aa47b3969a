import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import rnn

from against_cpu import check, gradients


def check_module(module, call, x):
    def fn(x):
        moved = copy.deepcopy(module).to(x.device)
        results = call(moved, x.requires_grad_())
        return results, gradients(results, [x, *moved.parameters()])

    check(fn, x)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(kind, bias):
    check_module(kind(3, 4, bias), lambda cell, x: cell(x, cell(x)), torch.randn(2, 3))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}),
        (nn.GRU, {"bidirectional": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layers(kind, options):
    check_module(kind(3, 4, **options), lambda layer, x: layer(x), torch.randn(3, 2, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    def call(layer, x):
        packed, state = layer(rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0], state

    check_module(kind(3, 4, bidirectional=True), call, torch.randn(3, 2, 3))


def test_second_derivative():
    def call(layer, x):
        return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)

    check_module(nn.RNN(3, 4), call, torch.randn(3, 2, 3))


def test_a_longer_sequence_adds_no_ops():
    layer = nn.LSTM(3, 4).npu()

    def step(x, params):
        return torch.autograd.grad(torch.func.functional_call(layer, params, x)[0].sum(), x)

    trace, params = make_fx(step, tracing_mode="fake"), dict(layer.named_parameters())
    short, long = (trace(torch.randn(n, 2, 3).npu().requires_grad_(), params) for n in (2, 50))
    assert len(short.graph.nodes) == len(long.graph.nodes)
