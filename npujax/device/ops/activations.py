"""Activations that torch's decompositions serve."""

from npujax.device.routes import borrow

borrow("_softmax_backward_data", "_log_softmax_backward_data")
