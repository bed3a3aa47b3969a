"""The replacements for parts of `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from npujax.backend import lifecycle, pinned
from npujax.distributed import backend
from npujax.distributed.backend import CPU, NPU
from npujax.patches.patching import Original


def gloo_unless_named(original: Original, self: Any, backend: str) -> None:
    original(self, "cpu:gloo" if backend == dist.Backend.UNDEFINED else backend)


def new_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    if args[3:4] == (dist.Backend.GLOO,) and getattr(kwargs.get("device_id"), "type", None) == NPU:
        kwargs["device_id"] = None  # A Gloo subgroup inherits this from the world, and cannot be bound to it.
    group, store = original(*args, **kwargs)
    if type(group) is dist.ProcessGroup:
        backend.complete(group)
    return group, store


def no_accelerator_in_a_cpu_job(original: Original, *args: Any, **kwargs: Any) -> torch.device:
    world = dist.group.WORLD
    if (
        isinstance(world, dist.ProcessGroup)
        and not lifecycle.loaded.reached
        and not backend.serves(world, NPU)
    ):
        return torch.device(CPU)
    return original(*args, **kwargs)


def new_groups_for_a_mesh(original: Original, parent_pg: Any, split_ranks: Any, **options: Any) -> Any:
    if getattr(parent_pg.bound_device_id, "type", None) != NPU:
        return original(parent_pg=parent_pg, split_ranks=split_ranks, **options)
    groups = [dist.new_group(ranks, **options) for ranks in split_ranks]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def pinned_memory_for_ddp(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.device_type == NPU and (self.find_unused_parameters or self.static_graph):
        pinned.serve_native_callers()
    return original(self, *args, **kwargs)
