import concurrent.futures
import dataclasses
import errno
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import npujax
from npujax import cli
from npujax.dispatch import calls, precedents
from npujax.lowering import registry, tracing
from npujax.runtime import cache, programs, store
from processes import run

SCRIPT = """
    import torch, npujax
    x = torch.arange(6.0).npu().view(2, 3)
    print((x @ x.T).relu()[torch.tensor([1])].sum().item(), npujax.metrics().compiles)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUJAX_CACHE", str(path := tmp_path / "cache"))
    store.complain.cache_clear()
    return path


def work(index=1):
    """Runs as a new process would, and returns the programs that it had to compile."""
    torch.npu.synchronize()
    for memory in (calls._plans, precedents._latest):
        memory.clear()
    for memo in (tracing._traced, programs.compiled, programs._program):
        memo.cache_clear()
    before = npujax.metrics()
    assert (torch.tensor([1.0, 4.0]).npu().sqrt()[torch.tensor([index])] + 1).item() == 3
    assert npujax.metrics().reruns == before.reruns
    return npujax.metrics().compiles - before.compiles


def test_a_second_process_compiles_nothing_and_the_folder_is_private(tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path), "NPUJAX_CACHE": ""}
    assert [run(SCRIPT, **variables) for _ in range(2)] == ["64.0 1", "64.0 0"]
    assert stat.S_IMODE((tmp_path / "npujax").stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "npujax").iterdir()} == {0o600}


@pytest.mark.parametrize("factor", ["svdvals(x)", "qr(x).R", "cholesky(x)", "eigvals(x)"])
def test_a_second_process_can_start_with_a_loaded_factorisation(tmp_path, factor):
    script = f"""
        import torch, npujax
        x = torch.diag(torch.tensor([0.25, 1.0])).npu()
        print(torch.linalg.{factor}.abs().max().item(), npujax.metrics().compiles > 0)
    """
    assert [run(script, NPUJAX_CACHE=str(tmp_path)) for _ in range(2)] == ["1.0 True", "1.0 False"]


def test_a_hit_traces_nothing_and_keeps_its_checks(folder):
    assert (work(), work(), tracing._traced.cache_info().currsize) == (1, 0, 0)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        work(5)


def test_off_keeps_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NPUJAX_CACHE", "off")
    assert (work(), work(), list(tmp_path.iterdir())) == (1, 1, [])


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"x" + b[-8:]]
)
def test_a_damaged_entry_costs_a_compile_and_is_replaced(folder, caplog, damage):
    work()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert (work(), work(), caplog.text.count("a damaged entry")) == (1, 0, 1)


def test_an_entry_under_another_name_counts_as_damaged(folder):
    work()
    small, *_, program = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)
    shutil.copy(small, program)
    assert work() == 1


@pytest.mark.parametrize(("call", "code"), [("replace", errno.ENOSPC), ("open", errno.EROFS)])
def test_a_full_or_read_only_disk_costs_a_compile_and_leaves_nothing(folder, monkeypatch, caplog, call, code):
    allowed = getattr(os, call)

    def refuse(path, *args, **kwargs):
        if Path(path).parent == folder:
            raise OSError(code, os.strerror(code))
        return allowed(path, *args, **kwargs)

    monkeypatch.setattr(os, call, refuse)
    assert (work(), work(), list(folder.iterdir()), caplog.text.count("cannot be written")) == (1, 1, [], 1)


def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, caplog):
    work()
    entries = set(folder.iterdir())
    folder.chmod(0o777)
    store._opened.cache_clear()
    assert work() == 1 and set(folder.iterdir()) == entries and "another user can write" in caplog.text


def test_a_file_in_place_of_the_folder_is_left_alone(folder, capsys):
    folder.write_text("mine")
    assert (work(), cli.main(["cache", "clear"]), folder.read_text()) == (1, 1, "mine")
    assert "cannot be used" in capsys.readouterr().err


def test_the_key_covers_the_flags_the_processor_the_code_and_the_chip(folder, monkeypatch):
    work()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    assert work() == 1
    monkeypatch.setattr(cache, "_processor", lambda: "another")
    assert work() == 1
    monkeypatch.setattr(cache, "_code", "edited")
    assert work() == 1
    with npujax.configure(chip="Ascend910A"):
        assert (work(), work()) == (1, 0)


def test_an_edit_to_the_source_is_not_hidden_by_the_cache(tmp_path):
    shutil.copytree(Path(npujax.__file__).parent, copy := tmp_path / "npujax")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import torch; print(torch.ones(1).npu().mul(3).item())"
    assert run(code) == "3.0"
    source = copy / "lowering" / "aten" / "arithmetic.py"
    source.write_text(source.read_text().replace("    return x * y\n", "    return x * y * 2\n"))
    assert run(code) == "6.0"


def test_a_replaced_lowering_is_never_kept(folder, monkeypatch):
    work()
    entry = registry.find("aten::sqrt")
    monkeypatch.setitem(registry.LOWERINGS, "aten::sqrt", dataclasses.replace(entry, fn=lambda x: x / 2))
    assert (work(), work()) == (1, 1)
    monkeypatch.undo()
    work()


def test_the_entries_that_were_used_longest_ago_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 100_000)
    kept, keys = store.current(), [f"{n:064x}" for n in range(30)]
    for age, key in enumerate(keys):
        kept.write(key, bytes(10_000))
        os.utime(folder / f"{key}.npujax", (age, age))
        assert kept.read(keys[0]) == bytes(10_000) and sum(kept.sizes().values()) <= store.MAX_BYTES
    assert kept.read(keys[1]) is None and kept.read(keys[-1]) is not None


def test_writers_and_readers_of_one_entry_never_see_a_part_of_it(folder, caplog):
    def rewrite(number):
        kept.write("0" * 64, bytes([number]) * 300_000)
        return len(set(kept.read("0" * 64)))

    kept = store.current()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rewrite, range(40))) == {1} and not caplog.text


def test_the_command_shows_the_cache_and_clears_only_its_entries(folder, capsys):
    work()
    (folder / "notes.txt").write_text("mine")
    assert (
        cli.main(["cache"]) == 0 and f"{len(list(folder.iterdir())) - 1} entries" in capsys.readouterr().out
    )
    assert cli.main(["cache", "clear"]) == 0 and [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_jaxs_own_cache_works_beside_ours(tmp_path):
    jaxs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    outputs = [
        run(SCRIPT, NPUJAX_CACHE=str(tmp_path / name), **jaxs) for name in ("first", "second", "second")
    ]
    assert [text.split()[0] for text in outputs] == ["64.0"] * 3 and list((tmp_path / "jax").iterdir())
