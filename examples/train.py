"""A CNN and an LSTM trained on the npu, on made-up data with noisy labels."""

import torch
import torch_npu  # noqa: F401
from torch import nn


def cnn():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 12)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 4)),
    )


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 32, num_layers=2, batch_first=True), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def losses(make_model, device="npu", steps=200):
    torch.manual_seed(0)
    model, patterns = make_model().to(device), torch.randn(4, 12, 12)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(steps):
        labels = torch.randint(4, (32,))
        x = patterns[labels] + 2 * torch.randn(32, 12, 12)
        loss = nn.functional.cross_entropy(model(x.to(device)), labels.to(device), label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    for make_model in (cnn, Lstm):
        for step, loss in enumerate(losses(make_model), 1):
            if step % 50 == 0:
                print(f"{make_model.__name__} step {step}: loss {loss:.4f}, {torch.npu.memory_allocated()} B")
