"""What is done for accelerators, tried on whichever device is here."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from npujax.lowering.tracing import tracing
from npujax.runtime import jaxprs, xla
from npujax.runtime.quotients import round_quotients
from npujax.runtime.scatters import order_scatters
from processes import run

RANDOM = np.random.default_rng(0)
PLACES, NEW = RANDOM.integers(-1, 6, (2, 40)), RANDOM.standard_normal((40, 5)).astype(np.float32)
SCATTERS = {
    "rows": lambda x, i, new: x.at[i[0]].set(new, mode="drop"),
    "clipped": lambda x, i, new: x.at[i[0]].set(new, mode="clip"),
    "columns": lambda x, i, new: x.at[:, i[0]].set(new.T, mode="drop"),
    "elements": lambda x, i, new: x.at[i[0], i[1]].set(new[:, 0], mode="drop", wrap_negative_indices=False),
    "batched": lambda x, i, new: jax.vmap(lambda row, at, y: row.at[at].set(y, mode="drop"))(
        x[:2], i, new.T[:2]
    ),
}


@pytest.mark.parametrize("fn", SCATTERS.values(), ids=SCATTERS)
def test_only_the_last_write_to_a_place_is_left(fn):
    args = np.zeros((5, 5), np.float32), PLACES, NEW
    with tracing():
        ordered = order_scatters(jax.make_jaxpr(fn)(*args))
        left = [e for e in jaxprs.equations(jax.make_jaxpr(ordered)(*args)) if e.primitive.name == "scatter"]
        assert [e.params["unique_indices"] for e in left] == [True]
        with jax.default_device(xla.host()):  # Which writes in order.
            expected = jax.jit(fn)(*args)
        np.testing.assert_array_equal(jax.jit(ordered)(*args)[0], expected)


def test_the_last_of_many_writes_wins():
    index, values = torch.randint(7, (50_000,)), torch.arange(50_000.0)
    written = torch.zeros(7).npu().scatter(0, index.npu(), values.npu())
    assert written.tolist() == [values[index == place].max() for place in range(7)]


def test_quotients_are_correctly_rounded():
    edges = np.float32([0, -0.0, 1, 41, np.inf, -np.inf, np.nan, 3e38, 2e-19])
    x, y = (
        np.concatenate([RANDOM.standard_normal(10_000, np.float32), e.ravel()])
        for e in np.meshgrid(edges, edges)
    )
    with tracing(), np.errstate(all="ignore"):
        (found,) = jax.jit(round_quotients(jax.make_jaxpr(jnp.divide)(x, y)))(x, y)
        normal = ~(np.abs(x / y) < 1.2e-38) | (x / y == 0)  # The CPU back end flushes the others.
        np.testing.assert_array_equal(np.asarray(found)[normal], (x / y)[normal])


def test_a_tpu_is_given_no_float64():
    with pytest.raises(NotImplementedError, match="TPU cannot hold a float64"):
        xla.put(np.ones(2), types.SimpleNamespace(platform="tpu"))


@pytest.mark.parametrize(("chosen", "seen"), [(None, "false"), ("true", "true")])
def test_a_gpus_memory_is_taken_on_demand_unless_the_user_says_otherwise(monkeypatch, chosen, seen):
    name, put, found = "XLA_PYTHON_CLIENT_PREALLOCATE", jax.device_put, []
    monkeypatch.setenv(name, chosen) if chosen else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "device_put", lambda x: found.append(os.environ[name]) or put(x))
    xla.devices.__wrapped__()
    assert found == [seen] and os.environ.get(name) == chosen


def test_an_op_that_the_platform_lacks_is_a_counted_fallback():
    code = """
        import jax, pytest, torch, npujax
        from npujax.runtime import executable, xla

        jax.config.update("jax_default_device", jax.devices()[1])
        lower, refusals = executable.Lowered, []

        def without_sines(graph, donated, device):
            if device != xla.host() and any(op.name == "aten::sin" for op, _ in graph.nodes):
                refusals.append(graph)
                raise NotImplementedError("no sines here")
            return lower(graph, donated, device)

        executable.Lowered = without_sines
        x = torch.arange(3.0)
        with pytest.warns(UserWarning, match=r"aten::sin.*cannot be compiled for"):
            for _ in range(3):
                y = (x.npu() * 2).sin() + 1
                torch.testing.assert_close(y.cpu(), (x * 2).sin() + 1)
        assert npujax.to_jax(y).device == jax.devices()[1]
        with npujax.configure(fallback="error"), pytest.raises(NotImplementedError, match="forbids"):
            x.npu().sin().cpu()
        print(dict(npujax.metrics().fallbacks), len(refusals))
    """
    assert run(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "{'aten::sin': 3} 2"
