import pytest
import torch
from torch import npu

from npujax.npu import host_memory


@pytest.fixture(autouse=True)
def nothing_pinned(monkeypatch):
    monkeypatch.setattr(host_memory, "_cache", host_memory._Cache())


def figures(name):
    return list(npu.host_memory_stats_as_nested_dict()[name].values())


def test_pinned_blocks_are_rounded_cached_and_reused():
    view = torch.ones(250).pin_memory()[1:]
    kept = view.pin_memory(), torch.empty(0, pin_memory=True), torch.ones(9)
    assert figures("active_bytes") == [1024, 1024, 1024, 0]
    del view, kept
    again = torch.ones(200).npu().to("cpu", non_blocking=True)
    torch.empty(1025, dtype=torch.uint8, pin_memory=True)
    assert figures("active_requests") == [1, 2, 3, 2] and figures("allocated_bytes") == [3072, 3072, 3072, 0]
    npu.host_empty_cache()
    npu.synchronize()
    stats = npu.host_memory_stats()
    assert (stats["allocated_bytes.current"], stats["num_host_alloc"], stats["num_host_free"]) == (1024, 2, 1)
    assert again.sum() == 200


def test_the_resets():
    kept = torch.ones(4, pin_memory=True)
    torch.ones(4, pin_memory=True)
    npu.reset_peak_host_memory_stats()
    assert figures("active_bytes") == [kept.nbytes, 16, 32, 16]
    npu.reset_accumulated_host_memory_stats()
    assert figures("active_bytes") == [16, 16, 0, 0] and figures("allocations") == [2, 2, 0, 0]
