"""The XLA device that programs run on, and transfers to it."""

from __future__ import annotations

import functools
import os

import jax
import numpy as np
import torch


@functools.cache
def device() -> jax.Device:  # type: ignore[valid-type]
    """JAX's default device at the time of first use."""
    (default,) = jax.device_put(np.zeros(0, np.uint8)).devices()
    return default


@functools.cache
def capacity() -> int:
    """The bytes that the XLA device can hold."""
    stats = device().memory_stats() or {}  # type: ignore[attr-defined]
    return stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(what: str, nbytes: int) -> None:
    if nbytes > capacity():
        raise torch.OutOfMemoryError(
            f"NPU out of memory: {what} needs {nbytes / 2**30:.2f} GiB, and the XLA device {device()} "
            f"that stands in for the chip has {capacity() / 2**30:.2f} GiB"
        )


def put(array: np.ndarray | jax.Array) -> jax.Array:
    """On the CPU back end the result may share the buffer, so the caller must give up writing to it."""
    with jax.enable_x64(True):
        return jax.device_put(array, device())
