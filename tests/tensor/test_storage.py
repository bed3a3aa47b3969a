import io
import pickle

import pytest
import torch
import torch_npu  # noqa: F401
from safetensors import torch as safetensors
from torch import nn

from against_cpu import assert_close


def reloaded(obj, **options):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("saved", "location", "loaded"),
    [("npu", None, "npu"), ("npu", "cpu", "cpu"), ("cpu", "npu:0", "npu"), ("npu", {"npu:0": "cpu"}, "cpu")],
)
def test_a_checkpoint_keeps_values_and_ties(saved, location, loaded):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    state = reloaded(model.to(saved).state_dict(), map_location=location, weights_only=True)
    assert_close(state, model.state_dict(), exact=True)
    assert state["0.weight"].device.type == loaded
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def test_pickle():
    x = pickle.loads(pickle.dumps(torch.arange(6).npu().view(2, 3).t()))
    assert (x.device.type, x.tolist()) == ("npu", [[0, 3], [1, 4], [2, 5]])


def test_safetensors(tmp_path):
    tensors = {"a": torch.randn(2, 3).npu(), "b": torch.randn(3).bfloat16().npu()}
    safetensors.save_file(tensors, tmp_path / "file")
    loaded = safetensors.load_file(tmp_path / "file", device="npu:0")
    assert loaded["a"].is_npu
    assert_close(dict(sorted(loaded.items())), tensors, exact=True)


def test_a_storage_is_freed_and_filled_again_under_its_views():
    x = torch.arange(4.0).npu()
    view, storage, before = x[2:], x.untyped_storage(), torch.npu.memory_allocated()
    assert storage.resize_(32).nbytes() == 32 and view.tolist() == [2, 3]
    storage.resize_(0)
    assert (view.untyped_storage().size(), x.data_ptr()) == (0, 0)
    assert torch.npu.memory_allocated() <= before - 16
    with pytest.raises(RuntimeError, match="out of bounds"):
        view + 1
    with pytest.raises(RuntimeError, match="not negative"):
        storage.resize_(-1)
    storage.resize_(16)
    x.fill_(5)
    assert view.tolist() == [5, 5]


def test_pinned_factories_and_copies_that_do_not_block():
    x = torch.ones(2).npu()
    made = [
        torch.empty(2, pin_memory=True),
        torch.tensor([0.0, 0.0], pin_memory=True),
        torch.zeros_like(x, device="cpu", pin_memory=True),
        x.new_empty(2, device="cpu", pin_memory=True),
    ]
    for host in made:
        assert host.is_pinned() and host.copy_(x, non_blocking=True).npu(non_blocking=True).tolist() == [1, 1]
    assert not torch.empty(2).is_pinned()
    with pytest.raises(RuntimeError, match="only dense CPU"):
        torch.empty(2, device="npu", pin_memory=True)


def doubled(x):
    return torch.ones(2, device=x.device) * 2 + torch.zeros_like(x)


def test_torch_still_knows_the_patched_factories():
    x = torch.ones(2).npu()
    assert torch.compile(doubled, backend="npu", fullgraph=True)(x).tolist() == [2, 2]
    if hasattr(torch.jit, "script"):  # torch 2.16 has none.
        assert torch.jit.script(doubled)(x).tolist() == [2, 2]
    assert torch.fx.symbolic_trace(doubled)(x).tolist() == [2, 2]
    assert {torch.zeros_like: "found"}[torch._C._VariableFunctions.zeros_like] == "found"
    assert pickle.loads(pickle.dumps(torch.zeros)) == torch.zeros
    with torch.device("npu"):
        assert torch.zeros(1).is_npu


def test_lazy_modules_move():
    assert nn.LazyLinear(2).npu()(torch.ones(3).npu()).shape == (2,)


def test_a_downloaded_tensor_can_be_resized():
    assert torch.ones(2).npu().cpu().resize_(100)[:2].tolist() == [1, 1]
    assert torch.ones(0, 2).npu().cpu().shape == (0, 2)
