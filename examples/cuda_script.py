"""A training script written for CUDA. One import moves it to the npu."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_npu.contrib import transfer_to_npu  # noqa: F401

assert torch.cuda.is_available()
device = torch.device("cuda:0")
torch.cuda.set_device(device)
torch.manual_seed(0)

inputs = torch.randn(512, 16)
loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 32, shuffle=True, pin_memory=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cuda")

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
for epoch in range(3):
    total = torch.zeros((), device="cuda")
    for x, y in loader:
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(x.cuda(non_blocking=True)), y.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total.item() / len(loader):.3f}")
end.record()
torch.cuda.synchronize()
print(f"{start.elapsed_time(end):.0f} ms and {torch.cuda.max_memory_allocated()} bytes on {total.device}")
