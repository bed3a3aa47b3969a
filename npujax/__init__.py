"""A PyTorch `npu` device that stands in for Ascend's `torch_npu`. Importing it registers the device."""

import importlib
from typing import TYPE_CHECKING, Any

import torch as _torch

import _npujax_boot
from npujax.config.settings import configure
from npujax.runtime.metrics import metrics

if TYPE_CHECKING:
    from npujax.parity.compare import compare
    from npujax.runtime.explain import explain
    from npujax.tensor.transfer import from_jax, physical, to_jax

__version__ = "0.1.0"
__all__ = ["compare", "configure", "explain", "from_jax", "metrics", "physical", "to_jax"]

_NEED_JAX = {
    "compare": "parity.compare",
    "explain": "runtime.explain",
    "from_jax": "tensor.transfer",
    "physical": "tensor.transfer",
    "to_jax": "tensor.transfer",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("npujax.testing")
    if name not in _NEED_JAX:
        raise AttributeError(f"module 'npujax' has no attribute {name!r}")
    if _npujax_boot.disabled():
        raise RuntimeError(f"npujax.{name} needs the npu device, which NPUJAX_DISABLE has turned off")
    _torch.npu.init()  # type: ignore[attr-defined]
    return getattr(importlib.import_module(f"npujax.{_NEED_JAX[name]}"), name)


if not _npujax_boot.disabled():
    _npujax_boot.offer_facade()
    importlib.import_module("npujax.backend.bootstrap").register()
