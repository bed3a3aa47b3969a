"""What changes on the host once the device is in use."""

from __future__ import annotations

import os

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from npujax.backend import pinned
from npujax.dispatch import infer
from npujax.runtime import xla
from npujax.runtime.stream import stream
from npujax.tensor.memory import Memory


class _Forked:
    """Takes the place of the lock that every use of the device starts with."""

    def __enter__(self) -> None:
        raise RuntimeError(
            "Cannot re-initialize NPU in forked subprocess: XLA's threads stayed in the parent. Keep npu "
            "tensors out of DataLoader workers, or use the 'spawn' start method"
        )

    def __exit__(self, *exception: object) -> None:
        pass


def _after_fork() -> None:
    if xla.devices.cache_info().currsize:
        stream.lock = _Forked()  # type: ignore[assignment]


_no_shape = vars(UninitializedTensorMixin)["shape"].fget


def _lazy_shape(self: torch.Tensor) -> torch.Size:
    """A lazy module's parameter hides its shape, which the kernels that move it need."""
    return _no_shape(self) if torch._C._is_torch_function_enabled() else self.size()


UninitializedTensorMixin.shape = property(_lazy_shape)  # type: ignore[assignment]
os.register_at_fork(after_in_child=_after_fork)
pinned.factories.apply()
Memory.provisional = lambda: bool(infer.muted) or stream.capturing
