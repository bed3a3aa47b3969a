"""Write what a user might store into a folder: `python write.py FOLDER`, with the release installed."""

import pickle
import sys
from pathlib import Path

import torch
import torch_npu
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath

import npujax

folder = Path(sys.argv[1])
torch.manual_seed(0)

weight = torch.arange(6.0).view(2, 3).npu().requires_grad_()
optimizer = torch_npu.optim.NpuFusedLamb([weight], lr=0.1)
weight.sum().backward()
optimizer.step()
checkpoint = {
    "packed": torch_npu.npu_format_cast(torch.arange(6.0).view(2, 3).npu(), torch_npu.Format.FRACTAL_NZ),
    "weight": weight.detach(),
    "optimizer": optimizer.state_dict(),
    "scaler": torch.npu.amp.GradScaler(init_scale=8.0, dynamic=False).state_dict(),
    "rng": torch.npu.get_rng_state(),
    "next draw": torch.rand(3, device="npu"),
}
torch.save(checkpoint, folder / "checkpoint.pt")

generator = torch.Generator("npu").manual_seed(7).set_offset(3)
torch.save([generator, torch.npu.CubeMathType.USE_HF32, torch_npu.Format.NC1HWC0], folder / "objects.pt")

model = torch.nn.Sequential(torch.nn.Linear(2, 2), DropoutWithByteMask(0.25), NpuDropPath(0.5))
model.extend([torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)]).half().eval()
for layer in model[0], model[3]:
    layer.weight.data, layer.bias.data = torch.eye(2).half() * 1000, torch.zeros(2).half()
report = npujax.compare(model, torch.tensor([[1.0, 2.0]]).half())
report.to_json(folder / "report.json")
(folder / "report.pkl").write_bytes(pickle.dumps([report, npujax.metrics()]))

model = report.remedy.apply(model).npu()
model.cast = torch_npu.npu_format_cast
torch.save([model, torch_npu.optim.NpuFusedAdamW(model.parameters(), lr=0.5)], folder / "module.pt")
