import pytest
import torch
import torch_npu
from torch import nn

import npujax
from against_cpu import assert_close
from npujax.runtime import programs, weights, xla


@pytest.fixture(autouse=True)
def shelf(monkeypatch):
    """The weights are hoisted whichever device runs the tests."""
    hoist = weights.hoist
    monkeypatch.setattr(weights, "hoist", lambda graph, device: hoist(graph, xla.host()))
    monkeypatch.setattr(weights, "shelf", weights.Shelf())
    programs.compiled.cache_clear()
    yield weights.shelf
    programs.compiled.cache_clear()


def network(dtype=torch.float32):
    layers = nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 1100, 1), nn.ConvTranspose2d(1100, 32, 2)
    return nn.Sequential(*layers).to("npu", dtype), torch.randn(1, 128, 4, 4, dtype=dtype).npu()


@torch.no_grad()
def executions(model, x):
    torch.npu.synchronize()
    before, result = npujax.metrics().executions, model(x).cpu()
    return npujax.metrics().executions - before, result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["graph", "compile"])
def test_a_weight_is_prepared_once_and_again_when_it_changes(monkeypatch, dtype, wrap):
    model, x = network(dtype)
    run = wrap(model)
    (first, result), (second, again) = executions(run, x), executions(run, x)
    assert (first - second, torch.equal(result, again)) == (3, True)
    model[0].weight.data[:, :64] *= -1
    third, changed = executions(run, x)
    assert third == second + 1
    monkeypatch.setattr(weights, "hoist", lambda graph, device: None)
    programs.compiled.cache_clear()
    assert_close(changed, executions(model, x)[1])


def test_a_weight_in_an_internal_format_is_unpacked_once():
    model, x = network()
    _, expected = executions(model, x)
    model[0].weight.data = torch_npu.npu_format_cast(model[0].weight.data, torch_npu.Format.FRACTAL_Z)
    (first, _), (second, result) = executions(model, x), executions(model, x)
    assert first == second + 1 and torch.equal(result, expected)


def test_what_is_kept_goes_with_the_model_and_stays_within_the_budget(monkeypatch, shelf):
    model, x = network()
    _, expected = executions(model, x)
    one = shelf.nbytes
    monkeypatch.setattr(weights, "MAX_BYTES", one)
    other, _ = network()
    executions(other, x)
    assert shelf.nbytes == one > 0 and torch.equal(executions(model, x)[1], expected)
    del model, other
    assert shelf.nbytes == 0


def test_training_keeps_nothing(shelf):
    model, x = network()
    model(x).sum().backward()
    torch.npu.synchronize()
    assert shelf.nbytes == 0
