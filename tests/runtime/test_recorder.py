import gc
import threading

import jax
import pytest
import torch

from against_cpu import check
from counting import counted
from npujax.runtime import programs
from npujax.runtime import recorder as runtime
from processes import run


def test_graph_mode_fuses_and_eager_mode_does_not(mode):
    x = torch.rand(5).npu()
    with counted() as counts:
        ((x * 2).sin() + x).cpu()
    assert counts["executions"] == {"graph": 1, "eager": 3}[mode]


def test_numbers_offsets_and_seeds_compile_nothing(mode):
    x = torch.rand(6, 4).npu()

    def step(i):
        torch.manual_seed(i)
        x[i].add_(torch.rand(4, device="npu"), alpha=0.1 * i + 0.05)
        return (x[i] * (i + 0.5)).cpu()

    step(0)
    with counted() as counts:
        for i in range(1, 6):
            step(i)
    assert counts["compiles"] == 0


def test_a_loop_that_never_reads_is_cut_into_the_same_few_programs(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_NODES", 64)
    x, longest = torch.zeros(2).npu(), 0
    with counted() as counts:
        for _ in range(2000):
            x = (x + 2).abs() - 1
            longest = max(longest, runtime.recorder.trace.length)
    assert x.tolist() == [2000, 2000] and longest <= 96 and counts["compiles"] <= 3


def test_a_training_loop_settles():
    model = torch.nn.Linear(3, 1).npu()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for steps in (2, 4):
        with counted() as counts:
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.rand(2, 3).npu()).sum().backward()
                optimizer.step(), schedule.step()
    assert counts == {"compiles": 0, "executions": 4}


def test_a_near_copy_of_a_graph_compiles_only_what_changed():
    def step(x, cache, index):
        x = x[index]
        for i in range(40):
            x = x + cache.sum() if i % 10 == 5 else x.sin() * 2
        return x

    x, index = torch.rand(3), torch.tensor([2, 0, 1])
    for length in (5, 6, 7):
        with counted() as counts:
            check(step, x, torch.ones(length) / 8, index)
    assert counts["compiles"] == 1
    with pytest.raises(IndexError):
        step(x.npu(), torch.ones(7).npu(), (index + 1).npu()).cpu()


def test_an_unrolled_loop_that_keeps_every_turn_compiles_a_few_turns():
    def loop(h, table, indices):
        history = h.new_zeros(len(indices), 4)
        for i, index in enumerate(indices):
            h = h + table[index][0]
            history[i] = h
        return history

    with counted() as counts:
        check(loop, torch.zeros(4), torch.rand(5, 4), torch.randint(5, (200, 1)))
    assert counts["compiles"] <= 3 < counts["executions"]


def test_a_long_chain_compiles_a_short_piece():
    x = torch.zeros(7).npu()
    with counted() as counts:
        for _ in range(2000):
            x = x + 1
        assert x.tolist() == [2000] * 7
    assert counts["compiles"] <= 3 < counts["executions"]


def test_a_graph_with_checks_frees_its_inputs_without_the_garbage_collector():
    table, index = torch.ones(5, 4).npu(), torch.tensor([1]).npu()
    alive = set()
    gc.disable()
    try:
        for _ in range(4):
            table = table + table[index]
            torch.npu.synchronize()
            alive.add(len(jax.live_arrays()))
    finally:
        gc.enable()
    assert len(alive) == 1


def test_an_update_reuses_its_buffer_unless_another_tensor_holds_the_value():
    x = torch.zeros(1 << 15).npu() + 1
    torch.npu.synchronize()
    shared = torch.empty_like(x).copy_(x)
    assert x.add_(1)[0].item() == 2 and shared[0].item() == 1
    buffer = x.untyped_storage()._npujax.value.data
    assert x.add_(1)[0].item() == 3 and buffer.is_deleted()


def test_a_failed_check_spoils_only_what_depends_on_it():
    x, index = torch.arange(3.0).npu(), torch.tensor([0, 1, 7]).npu()
    picked = x.index_select(0, index)
    target, unrelated = x.clone().add_(picked), x + 1
    with pytest.raises(IndexError, match=r"index_select: index 7 is out of bounds.* size 3"):
        unrelated.cpu()
    assert (target.tolist(), unrelated.tolist()) == ([0, 1, 2], [1, 2, 3])
    with pytest.raises(IndexError, match="has no value"):
        picked.cpu()
    assert picked.zero_().tolist() == [0, 0, 0]


def test_an_error_is_raised_though_nobody_keeps_the_result(mode):
    x = torch.tensor([1, 0]).npu()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x // x
        torch.npu.synchronize()


def test_an_op_that_xla_rejects_costs_only_its_dependants(monkeypatch):
    def compiled(graph, *options):
        if any(op.name == "aten::sin" for op, _ in graph.nodes):
            raise jax.errors.JaxRuntimeError("rejected")
        return uncut(graph, *options)

    uncut = programs.uncut
    monkeypatch.setattr(programs, "uncut", compiled)
    x = torch.ones(2).npu()
    bad, good = x.sin() + 1, x * 3
    with pytest.raises(RuntimeError, match="rejected"):
        bad.cpu()
    assert good.tolist() == [3, 3]


def test_threads_share_the_device():
    results = {}

    def work(k):
        x = torch.zeros(1).npu()
        results[k] = [x.add_(k).item() for _ in range(20)][-1]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: 0, 1: 20, 2: 40}


def test_the_users_jax_settings_neither_change_nor_matter():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert (torch.ones(2, 7, dtype=torch.int64).npu() + torch.ones(7).npu()).sum().item() == 28
    assert jax.numpy.ones(1).dtype == "float32"


def test_programs_run_on_jaxs_default_device():
    code = """
        import jax, torch, npujax
        jax.config.update("jax_default_device", jax.devices()[1])
        elsewhere = npujax.from_jax(jax.device_put(jax.numpy.ones(2), jax.devices()[0]))
        tensors = torch.ones(2).npu() + elsewhere, torch.zeros(2, device="npu")
        print([npujax.to_jax(t).device.id for t in tensors])
    """
    assert run(code, JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2") == "[1, 1]"
