"""Under `accelerate launch`: the ranks train to the weights of one CPU process."""

import copy

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def train(model, optimizer, loader, backward):
    for x, y in loader:
        optimizer.zero_grad()
        backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()


accelerator = Accelerator()
torch.manual_seed(0)
data, reference = TensorDataset(torch.randn(32, 4), torch.randn(32, 2)), torch.nn.Linear(4, 2)
model = copy.deepcopy(reference)
prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 4))
train(*prepared, accelerator.backward)
whole_batches = DataLoader(data, 4 * accelerator.num_processes)
train(reference, torch.optim.SGD(reference.parameters(), 0.1), whole_batches, torch.Tensor.backward)
torch.testing.assert_close(model.weight.cpu(), reference.weight)

indices = accelerator.gather(torch.tensor([model.weight.device.index], device=accelerator.device))
accelerator.wait_for_everyone()
accelerator.print(accelerator.distributed_type.value, torch.distributed.get_backend(), indices.tolist())
accelerator.end_training()
