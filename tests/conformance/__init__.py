"""PyTorch's OpInfo database as a judge of the device."""
