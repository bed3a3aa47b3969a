"""Registering the device with torch, which does not import JAX."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from npujax.backend import devices, pinned, private, schema
from npujax.backend.guard import Guard

ENTRANCES = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
"""The ops that make a first tensor. FakeTensor looks for their kernels before anything has run."""

_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
"""These touch only sizes and strides, so torch's own kernels serve them."""

_COMPRESSED = """
    _to_copy values crow_indices col_indices ccol_indices row_indices
    sparse_compressed_tensor.comp_plain_value sparse_compressed_tensor.comp_plain_value_size
"""
"""Their generic kernels would make or take apart a compressed sparse tensor without asking the device."""

Kernel = Callable[..., Any]

on_swap: list[Callable[[Tensor, Tensor], None]] = []
"""Each is told of a tensor and of what is about to become its `data`."""


@functools.cache  # A registration ends when its library is collected.
def library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL" if namespace == "_" else "FRAGMENT")


def refuse(kind: str, op: private.OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        f"{op.name()}: the npu device has no {kind} tensors. Keep them on the CPU, or make them dense"
    )


_SPARSE: dict[private.OpOverload, Kernel] = {}


def serve_sparse(op: private.OpOverload, kernel: Kernel) -> None:
    _SPARSE[op] = kernel
    library("aten").impl(op, functools.partial(_any_sparse_op, op), "SparsePrivateUse1")


@private.hidden_from_dynamo
def _any_sparse_op(op: private.OpOverload, *args: Any, **kwargs: Any) -> Any:
    devices.init()
    if op not in _SPARSE:
        raise NotImplementedError(f"npujax does not implement {op.name()} for sparse tensors. Use to_dense()")
    # torch starts a sparse tensor on the current device, and expects the kernel's guard to have chosen that.
    named = [kwargs.get("device"), *(x.device for x in args if isinstance(x, Tensor))]
    with torch.accelerator.device_index(next((d.index for d in named if d and d.type == "npu"), None)):
        return _SPARSE[op](*args, **kwargs)


def _can_swap_data(self: Tensor, other: Tensor) -> bool:
    """Lets `Module.npu()` set `param.data`, and so keep each Parameter, its ties and its optimizer."""

    def kind(t: Tensor) -> Any:
        if t.layout is not torch.strided:
            return t.layout
        dense = t.device.type in ("cpu", "cuda", "mps", "xpu", "hpu", "mtia", "npu")
        return "dense" if dense and not (t.is_quantized or t.is_nested) else private.keys_of(t).raw_repr()

    for listener in on_swap:
        listener(self, other)
    return kind(self) == kind(other)


def register(module: ModuleType, kernel_for: Callable[[private.OpOverload], Kernel]) -> None:
    """`module` becomes `torch.npu`. `kernel_for` is asked only once the device has been started."""
    if private.backend_name() != "privateuseone":
        raise ImportError(
            f"npujax cannot register its device: the backend {private.backend_name()!r} has taken torch's "
            "only slot for one. To use npujax instead, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and import it first"
        )

    @private.hidden_from_dynamo
    def any_op(op: private.OpOverload, *args: Any, **kwargs: Any) -> Any:
        devices.init()
        return kernel_for(op)(*args, **kwargs)

    private.register_backend("npu", module, Guard())
    everything, aten = library("_"), library("aten")
    everything.fallback(any_op, "PrivateUse1")
    everything.fallback(_any_sparse_op, "SparsePrivateUse1")
    for prefix, kind in (("SparseCsr", "compressed sparse"), ("Quantized", "such quantised")):
        everything.fallback(functools.partial(refuse, kind), f"{prefix}PrivateUse1")
    everything.fallback(functools.partial(refuse, "strided nested"), "NestedTensorPrivateUse1")
    for op in (schema.named(f"aten::{name}") for name in _COMPRESSED.split()):
        aten.impl(op, functools.partial(refuse, "compressed sparse", op), "SparseCsrPrivateUse1")
    for op in ENTRANCES:
        aten.impl(op, functools.partial(any_op, op), "PrivateUse1")
    for op in (schema.named(f"aten::{name}") for name in _VIEWS):
        aten.impl(op, private.metadata_kernel(op), "PrivateUse1")
    for key in ("CPU", "PrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    aten.impl("_pin_memory", pinned.pin_memory, "CPU")
    aten.impl("is_pinned", pinned.is_pinned, "CPU")
    os.register_at_fork(after_in_child=devices.after_fork)
