"""Attention over a sequence that is split among ranks. torch splits the buffers, and each rank gathers the keys."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, experimental
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn import functional


def _gathered(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Shard(2)]).full_tensor(grad_placements=[Partial()])


def _positions(ranks: int, length: int, device: torch.device) -> Tensor:
    """A row for each rank. To balance the load, torch gives a rank one chunk from each end of the sequence."""
    positions = torch.arange(ranks * length, device=device)
    if not _cp_options.enable_load_balance:
        return positions.view(ranks, length)
    heads, tails = positions.view(2, ranks, length // 2)
    return torch.cat([heads, tails.flip(0)], 1)


def _attend(
    local: Callable[..., Tensor],
    mesh: DeviceMesh,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """It refuses what `_npu_attention.py` in Ascend/pytorch and torch's ring refuse."""
    if attn_mask is not None or not query.ndim == key.ndim == value.ndim == 4:
        raise NotImplementedError(
            "context_parallel: attention has to be on 4-D inputs, and without attn_mask"
        )
    if _cp_options.enable_load_balance and not is_causal:
        raise RuntimeError("context_parallel: attention has to be causal while torch balances the load")
    if is_causal:
        if query.shape[2] != key.shape[2]:
            raise NotImplementedError("context_parallel: causal attention needs as many queries as keys")
        positions = _positions(mesh.size(), query.shape[2], query.device)
        attn_mask = positions[mesh.get_local_rank(), :, None] >= positions.flatten()
    key, value = _gathered(key, mesh), _gathered(value, mesh)
    return local(query, key, value, attn_mask, dropout_p, scale=scale, enable_gqa=enable_gqa)


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[Tensor] | None = None,
) -> Iterator[None]:
    attend = functools.partial(_attend, functional.scaled_dot_product_attention, mesh)
    with (
        experimental.context_parallel(
            mesh, buffers=buffers, buffer_seq_dims=buffer_seq_dims, no_restore_buffers=no_restore_buffers
        ),
        mock.patch.object(functional, "scaled_dot_product_attention", attend),
    ):
        yield
