"""What changes on the host once the device is in use: pinned factories, forked children, accounting."""

from __future__ import annotations

import os

from npujax.device import infer, pinned
from npujax.device.memory import Memory
from npujax.runtime import xla
from npujax.runtime.stream import stream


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


os.register_at_fork(after_in_child=_after_fork)
pinned.factories.apply()
Memory.provisional = lambda: bool(infer.muted) or stream.capturing
