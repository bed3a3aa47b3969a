"""The layers and functions of `torch_npu.contrib`."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return p


def dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if inplace:
        raise ValueError("dropout_with_byte_mask has no in-place form")
    return torch.ops.npu.dropout_with_byte_mask(input1, _probability(p), training)


class DropoutWithByteMask(nn.Module):
    """`max_seed` has no effect, here or on Ascend."""

    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        super().__init__()
        self.p, self.inplace = _probability(p), inplace

    def forward(self, input1: Tensor) -> Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)


class NpuDropPath(nn.Module):
    """Stochastic depth: dropout of whole samples."""

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        self.drop_prob = _probability(drop_prob or 0.0)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        return x * torch.dropout(x.new_ones(x.shape[:1] + (1,) * (x.ndim - 1)), self.drop_prob, True)

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        """Ascend draws the masks ahead on a second stream. Here they are part of the graph already."""
