import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def fails(message):
    return pytest.raises(dist.DistBackendError, match=message)


def check_disagreement(rank, size):
    """Every rank is told, no tensor changes, and the group goes on working."""

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype).npu()

    for x, message in (
        (ones(4, dtype=torch.int32 if rank else torch.float32), r"rank 0: all_reduce\(float32\[4\], SUM\)"),
        (ones(5 if rank else 4), r"rank 1.*: all_reduce\(float32\[5\], SUM\)"),
        (ones(2, 3) if rank else ones(3, 2), r"rank 0: all_reduce\(float32\[3, 2\], SUM\)"),
    ):
        with fails(message):
            dist.all_reduce(x)
        with fails(message):
            dist.all_reduce(x, async_op=True).wait()
        assert x.cpu().eq(1).all()
    with fails("from rank 1"):
        dist.broadcast(x := ones(2), rank)
    with fails("rank 0: barrier"):
        dist.all_reduce(x) if rank else dist.barrier()
    with fails("rank 0 sends 1 elements to rank 1, which expects 2"):
        dist.all_to_all_single(ones(size * (rank + 1)), ones(size * (rank + 1)))
    if rank < 2:
        with fails("rank 0 sends 3 elements of float32 to rank 1, which expects 2 elements"):
            dist.recv(x, 0) if rank else dist.send(ones(3), 1)
    dist.all_reduce(ones(rank + 2), async_op=True)
    with fails("disagree"):  # Nobody waits for that call, so the next one reports it.
        dist.barrier()
    dist.all_reduce(x)
    assert x.tolist() == [size, size]


def check_absent_rank(rank, size):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        with fails("all_reduce failed on rank 0 .* within the group's timeout"):
            dist.all_reduce(torch.ones(1).npu(), group=group)
    dist.barrier()


def check_killed_rank(rank, size):
    """Ends the launch, so it comes last."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).npu())
    loss = model(torch.ones(2).npu()).sum()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun would end the survivors before they report.
    signal.alarm(300)
    if rank == 1:
        dist.recv(torch.ones(1).npu(), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        dist.send(torch.ones(1).npu(), 1)
    with pytest.raises(RuntimeError, match="another rank has died"):
        loss.backward()
    with fails("another rank has died"):
        dist.all_reduce(x := torch.ones(1).npu())
    assert x.item() == 1
    print(f"rank {rank} outlived rank 1", flush=True)
    sys.exit()
