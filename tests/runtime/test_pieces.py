import random
import threading

import pytest
import torch
from torch import nn

import npujax
from against_cpu import assert_close, check
from counting import counted
from npujax.runtime import executable, pieces
from npujax.runtime import recorder as runtime
from npujax.runtime.recorder import recorder
from processes import run


def stack(layers, width):
    layer = nn.TransformerEncoderLayer(width, 2, 16, dropout=0.0)
    return nn.Sequential(*nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).layers)


def step(model, x):
    model(x).sin().sum().backward()
    return [p.grad for p in model.parameters()]


def test_more_layers_compile_nothing_more():
    for layers in (4, 9):
        model, x = stack(layers, 6), torch.randn(3, 2, 6)
        expected = [g.clone() for g in step(model, x)]
        model.zero_grad()
        with counted() as counts:
            assert_close(step(model.npu(), x.npu()), expected)
    assert counts["compiles"] == 0


def test_a_compiled_model_shares_its_layers_too():
    def layers(x, count):
        for i in range(count):
            for _ in range(8):
                x = (x @ x.mT).softmax(-1) * (i + 1.5) - x
        return x, x, x.sum()

    for count in (5, 7):
        x = torch.rand(3, 3)
        with counted() as counts:
            results = torch.compile(layers, backend="npu", dynamic=False)(x.npu(), count)
            torch.npu.synchronize()
        assert_close(results, layers(x.npu(), count))
    assert counts["compiles"] <= 1 < counts["executions"]


def test_a_trace_that_grows_too_long_ends_between_two_layers(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_NODES", 100)
    x = torch.rand(3).npu()
    with recorder.observing() as runs:
        x = x.abs().sqrt()
        for _ in range(60):
            x = x.sin().cos().exp().neg().tanh().atan().erf()
    assert len(runs) > 3 and {run.graph.nodes[-1][0].name for run in runs} == {"aten::erf"}


def test_the_cuts_do_not_depend_on_what_ran_before():
    def explained(length):
        def fn(x, cache):
            for i in range(60):
                x = x + cache.sum() if i % 10 == 5 else x.cos() * 2
            return x

        return str(npujax.explain(fn, torch.ones(3).npu(), torch.ones(length).npu()))

    first = explained(5)
    assert explained(6) != first == explained(5)


def test_distinct_ops_are_cut_into_pieces_of_bounded_length():
    choices, x = random.Random(0), torch.rand(2, 3)
    ops = [choices.choice([torch.sin, torch.neg, torch.abs, torch.fliplr, torch.flipud]) for _ in range(700)]

    def fn(x):
        for op in ops:
            x = op(x)
        return x

    with recorder.observing() as runs:
        check(fn, x)
    assert max(len(piece.graph.nodes) for piece in pieces.schedule(runs[0].graph).pieces) <= 256


def test_pieces_hand_on_the_buffer_of_a_tensor_that_is_written_in_place():
    x = torch.zeros(100, 1 << 9).npu() + 1
    torch.npu.synchronize()
    buffer = x.untyped_storage()._npujax.value.data
    with counted() as counts:
        for i in range(1, 100):
            x[i] = x[i - 1] + 1
        torch.npu.synchronize()
    assert counts["executions"] > 1 and buffer.is_deleted() and x[:, 0].tolist() == list(range(1, 101))


def test_a_failed_check_in_one_piece_undoes_only_the_writes_that_depend_on_it():
    table, total, steps = (torch.ones(1 << 15).npu() + 0 for _ in range(3))
    indices = [torch.tensor([i]).npu() for i in [0] * 40 + [1 << 15] + [0] * 19]
    torch.npu.synchronize()
    for index in indices:
        total.add_(table[index])
        steps.add_(1)
    with pytest.raises(IndexError, match="out of bounds"):
        torch.npu.synchronize()
    assert (total[0].item(), steps[0].item()) == (60, 61)


def test_pieces_compile_on_other_threads(monkeypatch):
    names, lower = set(), executable.Program.lower

    def watched(program, entry):
        finish = lower(program, entry)
        return lambda: (names.add(threading.current_thread().name), finish())

    monkeypatch.setattr(executable.Program, "lower", watched)
    _held = step(stack(3, 10).npu(), torch.randn(3, 2, 10).npu())
    torch.npu.synchronize()
    assert any(name.startswith("npujax-compile") for name in names)


def test_pieces_compile_while_the_interpreter_exits():
    code = """
        import atexit, torch
        x = torch.zeros(2).npu()
        for _ in range(300):
            x = x + 1
        atexit.register(lambda: print(x.cos().gt(-2).sum().item(), x.tolist()))
    """
    assert run(code, NPUJAX_CACHE="off") == "2 [300.0, 300.0]"


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_compile_is_announced_once_at_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr(executable, "PATIENCE", 0)
    monkeypatch.setattr(executable, "at_a_terminal", lambda: terminal)
    executable._explain_the_wait.cache_clear()
    for length in (1, 2):
        torch.ones(17, 19, length + 2 * terminal).npu().erfc().cpu()
    assert capsys.readouterr().err.count("XLA is compiling") == terminal
