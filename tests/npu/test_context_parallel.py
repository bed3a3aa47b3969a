import torch.distributed as dist
from distributed.launching import launch, torchrun
from npu import context_parallel_ranks


def test_on_one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    context_parallel_ranks.check_all(1)


def test_on_two_ranks():
    launch(*torchrun("--nproc-per-node", 2, context_parallel_ranks.__file__))
