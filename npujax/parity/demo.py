"""`npujax demo`: a small fp16 network in Ascend formats, compared with the CPU, then made to overflow."""

from __future__ import annotations

import copy
import timeit
from collections import OrderedDict

import torch
from torch import Tensor, nn

from npujax.config import settings
from npujax.formats.ids import Format
from npujax.parity.compare import compare
from npujax.tensor.formats import npu_format_cast, npu_format_cast_
from npujax.tensor.transfer import physical


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 32, 3), pool=nn.AdaptiveAvgPool2d(4)))
        self.project = nn.Linear(512, 64)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.project(self.features(images).flatten(1))
        return nn.functional.layer_norm(hidden, [64])


def main() -> int:
    with torch.no_grad(), settings.Change(allow_internal_format=True):
        return _show()


def _race(model: nn.Module, images: Tensor) -> None:
    """The error of each side against fp32 on the CPU, and the best of its warm times."""
    on_cpu, cpu_images = copy.deepcopy(model).cpu(), images.cpu()
    exact = copy.deepcopy(on_cpu).float()(cpu_images.float())

    def row(side: str, module: nn.Module, x: Tensor) -> None:
        error = (module(x).cpu().float() - exact).abs().max().item()
        seconds = min(timeit.repeat(lambda: module(x).cpu(), number=1, repeat=10))
        print(f"{side:<10}{error:>12.1e}{seconds * 1e3:>10.2f}")

    print(f"{'':<10}{'max error':>12}{'warm ms':>10}")
    row("torch CPU", on_cpu, cpu_images)
    for mode in ("eager", "graph"):
        with settings.configure(mode=mode):
            row(f"npu {mode}", model, images)


def _show() -> int:
    torch.manual_seed(0)
    model = Network().half().to("npu")
    images = npu_format_cast(torch.randn(8, 3, 32, 32).half().to("npu"), Format.NC1HWC0)
    weight = npu_format_cast_(model.project.weight, Format.FRACTAL_NZ)
    for name, tensor, format_ in (("input", images, Format.NC1HWC0), ("weight", weight, Format.FRACTAL_NZ)):
        stored = list(physical(tensor).shape)
        print(f"The {name}, {list(tensor.shape)}, is stored in {format_} as {stored}.")

    print("\n1. The network in fp16, against fp32 on the CPU.\n")
    _race(model, images)

    print("\n2. npujax.compare(model, images) checks each op of it.\n")
    print(healthy := compare(model, images))

    print("\n3. The same, with weights that are 1,000 times as large.\n")
    for parameter in model.parameters():
        parameter.mul_(1000)
    print((broken := compare(model, images)).verdict)
    return 0 if healthy.passed and broken.remedy is not None else 1
