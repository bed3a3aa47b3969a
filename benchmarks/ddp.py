"""A DDP training step on npu with hccl, against the same step on the CPU with Gloo.

    python benchmarks/ddp.py [--ranks 2] [--rounds 5] [--json FILE]

Each rank gets an equal share of the cores, for both contenders. They take turns, so that drift hits both.
"""

import argparse
import copy
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import npujax

WARM_UP, STEPS_PER_ROUND = 3, 5


def mlp():
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    return model, torch.randn(256, 784), torch.randint(10, (256,))


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000), nn.Flatten(0, 1))
    return model, torch.randint(1000, (8, 128)), torch.randint(1000, (8 * 128,))


MODELS = {"mlp": mlp, "transformer": transformer}


def trainer(model, x, y, device, group):
    model = DistributedDataParallel(copy.deepcopy(model).to(device), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    x, y = x.to(device), y.to(device)

    def train(steps):
        """The milliseconds that a step took, and the last loss."""
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            value = loss.item()
        torch.npu.synchronize()
        dist.barrier()
        return (time.perf_counter() - start) / steps * 1e3, value

    return train


def measure(name, rounds, hccl):
    torch.manual_seed(dist.get_rank())
    workload = MODELS[name]()
    contenders = {"cpu": trainer(*workload, "cpu", None), "npu": trainer(*workload, "npu", hccl)}
    for train in contenders.values():
        train(WARM_UP)
    compiles = npujax.metrics().compiles
    samples = [{key: train(STEPS_PER_ROUND) for key, train in contenders.items()} for _ in range(rounds)]
    dist.all_reduce(late := torch.tensor(npujax.metrics().compiles - compiles))
    cpu, npu = (statistics.median(sample[key][0] for sample in samples) for key in contenders)
    losses = {f"{key}_loss": loss for key, (_, loss) in samples[-1].items()}
    return {
        "model": name,
        "cpu_ms": cpu,
        "npu_ms": npu,
        "ratio": npu / cpu,
        "late_compiles": int(late),
        **losses,
    }


def run_rank(rank, options, rendezvous):
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[rank :: options.ranks] or cores)
    torch.set_num_threads(options.threads)
    torch.npu.set_device(rank)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.ranks)
    hccl = dist.new_group(backend="hccl")
    rows = [measure(name, options.rounds, hccl) for name in options.models]
    dist.destroy_process_group()
    if rank == 0:
        print(f"| Model | CPU, Gloo | npu, hccl | Ratio | Compiles after step {WARM_UP} | Loss, CPU / npu |")
        print("|---" * 6 + "|")
        for row in rows:
            print(
                "| {model} | {cpu_ms:.1f} ms | {npu_ms:.1f} ms | {ratio:.2f}× | {late_compiles} "
                "| {cpu_loss:.4f} / {npu_loss:.4f} |".format(**row)
            )
        if options.json:
            options.json.write_text(json.dumps(rows, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if min(options.ranks, options.rounds) < 1:
        parser.error("--ranks and --rounds must be at least 1")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    options.threads = max(1, cores // options.ranks)
    os.environ["LOCAL_WORLD_SIZE"] = str(options.ranks)
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder, "store").as_uri()), options.ranks)


if __name__ == "__main__":
    main()
