from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import npu

from processes import run

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("allocator")


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="npu")


def requested(segments):
    return sum(segment["requested_size"] for segment in segments)


def test_a_pool_keeps_its_segments_until_it_ends(mode):
    pool, x = npu.MemPool(), torch.ones(4).npu()
    with npu.use_mem_pool(pool):
        y, large = x * 3, block(3 * MIB)
        assert pool.use_count() == 2
    assert pool.use_count() == 1 and y.tolist() == [3] * 4
    assert [(s["total_size"], s["requested_size"]) for s in pool.snapshot()] == [
        (2 * MIB, 16),
        (20 * MIB, 3 * MIB),
    ]
    del large
    outside = block(3 * MIB)
    npu.empty_cache()
    assert npu.memory_reserved() == 44 * MIB and requested(npu.memory_snapshot((0, 0))) == 16 + len(outside)
    del pool
    assert npu.memory_reserved() == 24 * MIB and y.tolist() == [3] * 4
    del y
    npu.empty_cache()
    assert npu.memory_reserved() == 22 * MIB


def test_the_innermost_pool_of_this_thread_serves():
    inner, outer = npu.MemPool(), npu.MemPool()
    with npu.use_mem_pool(outer), ThreadPoolExecutor() as threads:
        kept = [block(1), threads.submit(block, 2).result()]
        with npu.use_mem_pool(inner):
            kept.append(block(4))
        kept.append(block(8))
    assert [requested(npu.memory_snapshot(id)) for id in (outer.id, inner.id, (0, 0))] == [9, 4, 2]


def test_a_pool_serves_only_the_device_that_was_named():
    code = """
        import torch, torch_npu
        with torch.npu.use_mem_pool(pool := torch.npu.MemPool(), 1):
            kept = torch.empty(1, device="npu:0"), torch.empty(2, device="npu:1")
        print([(segment["device"], segment["requested_size"]) for segment in pool.snapshot()])
    """
    assert run(code, ASCEND_RT_VISIBLE_DEVICES="0,1") == "[(1, 8)]"


@pytest.mark.parametrize(("no_split", "segments"), [(False, 1), (True, 2)])
def test_no_split(no_split, segments):
    with npu.use_mem_pool(pool := npu.MemPool(no_split=no_split)):
        kept = block(3 * MIB), block(3 * MIB)
    assert len(pool.snapshot()) == segments and requested(pool.snapshot()) == sum(map(len, kept))


def test_only_a_pool_that_says_so_is_the_last_resort():
    npu.set_per_process_memory_fraction(70 * MIB / npu.mem_get_info()[1])
    pools = npu.MemPool(), npu.MemPool(use_on_oom=True)
    for pool in pools:
        with npu.use_mem_pool(pool):
            block(15 * MIB)
    kept = [block(37 * MIB)]
    assert requested(pools[1].snapshot()) == 0
    kept.append(block(15 * MIB))
    assert [requested(pool.snapshot()) for pool in pools] == [0, 15 * MIB]
    with pytest.raises(torch.OutOfMemoryError):
        block(15 * MIB)


def test_bad_uses_of_a_pool():
    with pytest.raises(NotImplementedError, match="another allocator"):
        npu.MemPool(object())
    with pytest.raises(TypeError, match="takes a MemPool"), npu.use_mem_pool((0, 1)):
        pass
    with npu.use_mem_pool(pool := npu.MemPool()):
        with pytest.raises(RuntimeError, match="in use"), npu.use_mem_pool(pool):
            pass
        assert pool.use_count() == 2
