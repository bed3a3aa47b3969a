"""A pytest plugin that lowers each op of each compiled program for CUDA and for a TPU too, which needs no device.

Each process appends its outcomes to a file in the folder that `--lowered` names.
"""

import json
import os
from pathlib import Path

import jax
import pytest

from npujax.lowering import registry
from npujax.lowering.tracing import traced, tracing
from npujax.runtime import compiler

PLATFORMS = ("cuda", "tpu")


def refusal(op, platform):
    """Why JAX cannot lower the op for the platform, if it cannot."""
    operands = [jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in op.operands]

    def function(*arrays):
        return traced(op).apply(*arrays)

    with tracing():
        program = jax.jit(function).trace(*operands)
        for rewrite in compiler.rewrites_for("gpu" if platform == "cuda" else platform):
            if (rewritten := rewrite(program.jaxpr)) is not None:
                program = jax.jit(rewritten).trace(*operands)
        try:
            text = program.lower(lowering_platforms=(platform,)).as_text()
        except NotImplementedError as error:
            return str(error)
    return "It calls back into Python." if "callback" in text else None


def name_of(op):
    return op.name if op.name in registry.LOWERINGS else op.name.partition(".")[0]


def pytest_addoption(parser):
    parser.addoption("--lowered", type=Path)


@pytest.fixture(autouse=True, scope="session")
def lower_everything(request):
    """At the end, so that no test sees the tracing. One op stands for all of its name, dtypes and ranks."""
    ops, stages = {}, compiler.stages

    def noting(graph):
        *_, (_, last) = found = list(stages(graph))
        for op, _ in last.nodes:
            if (entry := registry.find(op.name)) and not entry.fn.__module__.startswith("test"):
                ops.setdefault((op.name, *((type_.dtype, type_.ndim) for type_ in op.operands[:2])), op)
        yield from found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "stages", noting)
        yield
    outcomes = [
        [name_of(op), platform, refusal(op, platform)] for op in ops.values() for platform in PLATFORMS
    ]
    (request.config.getoption("lowered") / f"{os.getpid()}.json").write_text(json.dumps(outcomes))
