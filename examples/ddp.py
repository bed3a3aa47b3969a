"""Data-parallel training, written as for Ascend. Run: torchrun --nproc-per-node 2 examples/ddp.py"""

import os

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    dist.init_process_group("hccl")

    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())  # Is the point inside the circle?
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)

    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
    model = DistributedDataParallel(model, device_ids=[device])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for epoch in range(5):
        sampler.set_epoch(epoch)
        correct = torch.zeros((), dtype=torch.int64, device=device)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            logits = model(x)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            correct += (logits.argmax(1) == y).sum()
        dist.all_reduce(correct)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {correct.item() / len(dataset):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
