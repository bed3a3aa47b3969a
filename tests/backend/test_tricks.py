import platform
import re
from pathlib import Path

import pytest
import torch

from npujax.backend import tricks
from npujax.backend.guard import Guard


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


def test_an_unknown_processor_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(tricks.BrokenTrick, match="Ctrl-C"):
        Guard()


def test_the_guards_methods_are_where_torchs_header_has_them():
    header = Path(torch.__file__).parent / "include/c10/core/impl/DeviceGuardImplInterface.h"
    methods = re.findall(r"^ *virtual .*?(\w+)\(", header.read_text(), re.MULTILINE)
    assert {name: methods.index(name) for name in tricks.GUARD_SLOTS} == tricks.GUARD_SLOTS


def test_the_guard_never_enters_python_where_a_signal_could_abort_the_process(monkeypatch):
    calls = []
    monkeypatch.setattr(Guard, "type_", lambda self, answer=Guard.type_: calls.append(1) or answer(self))
    w = torch.ones(2, 2).to("npu").requires_grad_()
    (w.t() * 2).sum().backward()
    torch.Stream("npu").wait_event(torch.Event("npu"))
    assert w.grad.tolist() == [[2, 2], [2, 2]] and not calls
