"""The `hccl` backend of `torch.distributed`. Gloo carries the data, by way of the host."""
