"""Registers the device without importing JAX. The rest loads when an npu tensor is first asked for."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from npujax.backend import namespaces, private
from npujax.patches import early

ENTRANCES = ("empty.memory_format", "empty_strided")
"""The ops that make a first tensor. FakeTensor looks for their kernels before anything has run."""

_libraries: list[torch.library.Library] = []  # A registration ends when its library is collected.


def library(namespace: str, kind: str = "IMPL") -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


@functools.cache
def load() -> ModuleType:
    kernels = importlib.import_module("npujax.dispatch.kernels")
    if torch.distributed.is_available():
        importlib.import_module("npujax.distributed.backend").load()
    return kernels


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


@private.hidden_from_dynamo
def _any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    return load().kernel_for(op)(*args, **kwargs)


def refuse(kind: str) -> Callable[..., Any]:
    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{op.name()}: the npu device has no {kind} tensors. Keep them on the CPU, or make them dense"
        )

    return kernel


def register() -> None:
    if private.backend_name() != "privateuseone":
        raise ImportError(
            f"npujax cannot register its device: the backend {private.backend_name()!r} has taken torch's "
            "only slot for one. To use npujax instead, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and import it first"
        )
    private.register_backend("npu", importlib.import_module("npujax.npu"), early.Guard())
    everything, aten = library("_"), library("aten")
    everything.fallback(_any_op, "PrivateUse1")
    for prefix, kind in (("Sparse", "sparse"), ("SparseCsr", "sparse"), ("Quantized", "quantised")):
        everything.fallback(refuse(kind), f"{prefix}PrivateUse1")
    for name in ENTRANCES:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        aten.impl(op, functools.partial(_any_op, op), "PrivateUse1")
    early.install(aten)
    namespaces.install()
    if torch.distributed.is_available():
        importlib.import_module("npujax.distributed.backend").register()
