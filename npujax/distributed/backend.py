"""Registers the backend, without JAX, and keeps the presence of an accelerator from CPU programs.

An hccl group is an ordinary `ProcessGroup` whose backend for the npu is a Gloo one. Gloo never sees an npu
tensor, because `npujax.distributed.kernels` takes over the npu's c10d ops when the device loads.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from npujax.backend import bootstrap, pinned
from npujax.backend.patching import Patch, PatchSet

NPU, CPU = "npu", "cpu"
_GLOO, _CUSTOM = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroup.BackendType.CUSTOM

patch, late_patch = PatchSet(), PatchSet()


def is_hccl_available() -> bool:
    return dist.is_gloo_available()


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=[NPU])
    dist.is_hccl_available = is_hccl_available  # type: ignore[attr-defined]
    patch.apply()


def load() -> None:
    importlib.import_module("npujax.distributed.kernels")
    late_patch.apply()
    for group, (name, _) in c10d._world.pg_map.items():
        _extend_to_npu(group, name)


def _create(given: Any, hccl_options: Any) -> Any:
    """HCCL's own options tune buffers and streams, and change nothing here."""
    gloo = dist.ProcessGroupGloo(given.store, given.group_rank, given.group_size, timeout=given.timeout)
    gloo.options.global_ranks_in_group = given.global_ranks_in_group
    gloo.options.group_name = given.group_id
    dist.ProcessGroupGloo.supports_splitting = False  # type: ignore[assignment, misc]
    importlib.import_module("npujax.distributed.calls")
    return gloo


def serves(group: dist.ProcessGroup, device_type: str) -> bool:
    return any(device.type == device_type for device in group._device_types)


# A group made without naming a backend is the Gloo group that a CPU program expects. It takes npu tensors
# too, once there are any.


@patch("__init__", c10d.BackendConfig)
def _gloo_unless_named(original: Patch, self: Any, backend: str) -> None:
    original(self, "cpu:gloo" if backend == dist.Backend.UNDEFINED else backend)


def _extend_to_npu(group: dist.ProcessGroup, name: str) -> None:
    if name == dist.Backend.UNDEFINED and not serves(group, NPU):
        group._register_backend(torch.device(NPU), _GLOO, group._get_backend(torch.device(CPU)))


@patch("_new_process_group_helper", c10d)
def _new_group(original: Patch, *args: Any, **kwargs: Any) -> Any:
    if args[3:4] == (dist.Backend.GLOO,) and getattr(kwargs.get("device_id"), "type", None) == NPU:
        kwargs["device_id"] = None  # A Gloo subgroup inherits this from the world, and cannot be bound to it.
    group, store = original(*args, **kwargs)
    if type(group) is dist.ProcessGroup:
        name = c10d._world.pg_map[group][0]
        if bootstrap.is_loaded():
            _extend_to_npu(group, name)
        # Once any third-party backend is registered, torch gives "cpu:gloo" and its like no default backend.
        if ":" in name and group.name() == dist.Backend.UNDEFINED:
            group._set_default_backend(_GLOO if dist.Backend.GLOO in name else _CUSTOM)
    return group, store


@patch("_get_accelerator", torch._C)
def _no_accelerator_in_a_cpu_job(original: Patch, *args: Any, **kwargs: Any) -> torch.device:
    """`barrier(device_ids=...)` and `fully_shard` without a mesh go to whatever accelerator there is."""
    world = dist.group.WORLD
    if isinstance(world, dist.ProcessGroup) and not bootstrap.is_loaded() and not serves(world, NPU):
        return torch.device(CPU)
    return original(*args, **kwargs)


@patch("split_group", device_mesh)
def _new_groups_for_a_mesh(original: Patch, parent_pg: Any, split_ranks: Any, **options: Any) -> Any:
    """A mesh splits a world that is bound to a device. Gloo hangs there if the ranks' group counts differ."""
    if getattr(parent_pg.bound_device_id, "type", None) != NPU:
        return original(parent_pg=parent_pg, split_ranks=split_ranks, **options)
    groups = [dist.new_group(ranks, **options) for ranks in split_ranks]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def _pinned_memory_for_ddp(original: Patch, self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """The reducer uploads its map of used parameters from pinned memory, which it asks for in C++."""
    result = original(self, *args, **kwargs)
    if self.device_type == NPU and (self.find_unused_parameters or self.static_graph):
        pinned.serve_native_callers()
    return result


for _name in ("_ddp_init_helper", "_set_static_graph", "__setstate__"):
    late_patch(_name, DistributedDataParallel)(_pinned_memory_for_ddp)
