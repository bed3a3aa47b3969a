"""The replacement for how `torch.multiprocessing` takes a tensor apart."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from npujax.npu import sharing, streams
from npujax.patches.patching import Original, around


def _reduce_tensor(original: Original, tensor: Tensor) -> Any:
    """torch's own function refuses a tensor inside an autograd graph, and sends a sparse one as dense parts."""
    is_dense = tensor.device.type == "npu" and tensor.layout is torch.strided and not tensor.is_nested
    is_ours = is_dense and (tensor.is_leaf or not tensor.requires_grad)
    return sharing.reduce_tensor(tensor) if is_ours else original(tensor)


def reducer(owner: Any, name: str) -> Any:
    patched = around(_reduce_tensor)(owner, name)
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, patched)
    ForkingPickler.register(streams.Event, sharing.reduce_event)
    return patched
