import pytest
import torch

from npujax.backend import tricks


def test_a_storage_is_rebased_for_every_tensor_on_it():
    storage = tricks.storage_at(0x1000, torch.device("cpu"), 8)
    tensor = torch.empty(0, dtype=torch.uint8).set_(storage)
    tricks.rebase(storage, 0x2000, 16)
    assert (tensor.data_ptr(), storage.nbytes()) == (0x2000, 16)


def test_an_unknown_storage_layout_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(tricks, "storage_at", lambda *args: torch.UntypedStorage(1))
    with pytest.raises(tricks.BrokenTrick, match=r"cannot resize an npu storage with torch 2\."):
        tricks._storage_fields.__wrapped__()


def test_an_unknown_dlpack_layout_is_a_clear_error(monkeypatch):
    assert tricks.tensor_with_index(3, torch.int32).device == torch.device("npu:3")
    export = torch.utils.dlpack.to_dlpack
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", lambda x: export(x.view(4, 4)))
    with pytest.raises(tricks.BrokenTrick, match="cannot make tensors on npu:5"):
        tricks.tensor_with_index(5, torch.int32)


def test_unknown_bytecode_is_a_clear_error(monkeypatch):
    assert tricks.without_first_check(lambda: 7)() == 7
    monkeypatch.setattr(tricks, "_awaits", lambda: None)
    with pytest.raises(tricks.BrokenTrick, match="Ctrl-C"):
        tricks.without_first_check(lambda: 7)
