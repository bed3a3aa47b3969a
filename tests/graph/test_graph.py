import numpy as np
import pytest
import torch

from npujax import graph as ir
from npujax.runtime import compiler
from npujax.runtime.recorder import recorder

VECTOR = ir.Type((2,), np.dtype("float32"))
NEGATE = ir.primitive("negate", [VECTOR], VECTOR)


def linked():
    trace = ir.Trace()
    (y,) = trace.record(NEGATE, [ir.Value(VECTOR)])
    trace.record(NEGATE, [y])
    return ir.link(trace, trace.record(NEGATE, [y]))[0]


def test_linking_drops_dead_nodes_and_gives_equal_keys():
    assert len({linked(), linked()}) == 1
    assert ir.render(linked()).splitlines() == [
        "graph(%0: float32[2]):",
        "  %1: float32[2] = negate(%0)",
        "  %2: float32[2] = negate(%1)",
        "  return %2",
    ]


def test_ops_are_interned_by_their_exact_arguments():
    ops = [ir.primitive("f", [], VECTOR, static) for static in (1, 1.0, True, 1)]
    assert len(set(ops)) == 3


def test_pruning_keeps_checks():
    graph = ir.Graph((VECTOR,), ((NEGATE, (0,)), (NEGATE.replace(may_fail=True), (0,))), (0,))
    assert [op.may_fail for op, _ in ir.prune(graph).nodes] == [True]


@pytest.mark.parametrize(
    "graph",
    [
        ir.Graph((VECTOR,), ((NEGATE, (1,)),), (1,)),
        ir.Graph((VECTOR.to("int32"),), ((NEGATE, (0,)),), (1,)),
        ir.Graph((VECTOR,), (), (1,)),
    ],
)
def test_the_validator_rejects(graph):
    with pytest.raises(ValueError):
        ir.validate(graph)


def test_every_pass_leaves_a_valid_graph(monkeypatch):
    torch.npu.config.allow_internal_format = True
    monkeypatch.setattr(recorder, "observers", [graphs := []])
    x = torch.rand(2, 3, 4, 5).half().npu().npu_format_cast(3)
    x[0].mul_(x[torch.tensor([1])][0] + 0.5)
    ((x * x).softmax(1) @ x.mT).std().item()
    assert graphs
    for graph, _ in graphs:
        for _, stage in compiler.stages(graph):
            ir.validate(stage)
