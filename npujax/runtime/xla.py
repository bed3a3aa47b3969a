"""The XLA device that programs run on, and transfers to it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from npujax.runtime import heap
from npujax.runtime.tiers import Tier

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@contextlib.contextmanager
def _memory_on_demand() -> Iterator[None]:
    """Left alone, JAX takes three quarters of a GPU as it starts, and a second rank or test worker finds no room."""
    chosen = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_PREALLOCATE]


@functools.cache
def devices() -> list[Any]:
    """The local devices of JAX's default platform, starting with its default device at the time of first use."""
    with _memory_on_demand():
        (default,) = jax.device_put(np.zeros(0, np.uint8)).devices()
    heap.encourage_reuse()
    local = jax.local_devices(backend=default.platform)
    return local[local.index(default) :] + local[: local.index(default)]


def device(index: int = 0) -> Any:
    """The XLA device of `npu:index`. If there are fewer of them than npus, npus share them."""
    return devices()[index % len(devices())]


def host() -> Any:
    return jax.local_devices(backend="cpu")[0]


@functools.cache
def capacity() -> int:
    """The bytes that the XLA device can hold."""
    stats = device().memory_stats() or {}
    return stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


_BLOCK_SIZE = "xla_multiheap_size_constraint_per_heap"
_TUNING: dict[str, dict[str, Any]] = {
    "cpu": {
        _BLOCK_SIZE: -1,  # No limit, but for the programs to which `options_for` gives one.
        "xla_cpu_prefer_vector_width": 512,
        # The default starts all that it can at once, and so widens every fp16 weight before using the first.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # The library is the faster at products, and XLA's own loops at what lies between them.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION",
    },
    "gpu": {
        # Neither a race between threads nor one between kernels may decide a result.
        "xla_gpu_deterministic_ops": True,
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
    },
}
_QUICK: dict[str, dict[str, Any]] = {
    # Together these halve the compile time of a small program. Large transposes run slower under them.
    "cpu": {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1},
}
_UNOPTIMISED: dict[str, dict[str, Any]] = {
    # A third of the compile time again, for code that is three to five times slower.
    "cpu": {"xla_backend_optimization_level": 0},
}


@functools.cache
def compiler_options(tier: Tier, target: Any) -> dict[str, Any]:
    """XLA adds and drops its tuning options without notice, so only those that it still knows are passed."""
    tables = (_TUNING, _QUICK, _UNOPTIMISED)[: 1 + Tier.FULL - tier]
    tuning = {name: value for table in tables for name, value in table.get(target.platform, {}).items()}

    def known(options: dict[str, Any]) -> bool:
        try:
            with jax.default_device(target):
                jax.jit(lambda: None).lower().compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if not known(tuning):
        tuning = {name: value for name, value in tuning.items() if known({name: value})}
    # With excess precision, XLA may drop a rounding to half that is followed by a widening.
    return {"xla_allow_excess_precision": False, **tuning}


def options_for(tier: Tier, program: jax.stages.Lowered, target: Any) -> dict[str, Any]:
    options = dict(compiler_options(tier, target))
    if tier is Tier.UNOPTIMISED:
        return options
    text = program.as_text()
    if ".atan" in text:  # With vectors of 512 bits, jaxlib 0.10 and 0.11 compute them simply wrong.
        options.pop("xla_cpu_prefer_vector_width", None)
    if tier is Tier.FULL and _BLOCK_SIZE in options and heap.fits_in_blocks(text):
        options[_BLOCK_SIZE] = heap.BLOCK
    return options


@functools.cache
def bind_lapack(target: Any) -> None:
    """JAX does this when it lowers a factorisation. A loaded program was never lowered, and would crash without."""
    with jax.default_device(target):
        jax.jit(functools.partial(jax.lax.linalg.qr, pivoting=True)).lower(np.ones((1, 1), np.float32))


def bytes_needed(executable: Any) -> int:
    if (use := executable.memory_analysis()) is None:
        return 0
    return (
        use.argument_size_in_bytes
        + use.output_size_in_bytes
        + use.temp_size_in_bytes
        - use.alias_size_in_bytes
    )


def check_fits(what: str, nbytes: int) -> None:
    if nbytes > capacity():
        raise torch.OutOfMemoryError(
            f"NPU out of memory: {what} needs {nbytes / 2**30:.2f} GiB, and the XLA device {device()} "
            f"that stands in for the chip has {capacity() / 2**30:.2f} GiB"
        )


def check_dtype(dtype: np.dtype, target: Any) -> None:
    """A TPU has no float64. It would keep a pair of float32 in its place, with less range and fewer bits."""
    if target.platform == "tpu" and dtype in (np.float64, np.complex128):
        raise NotImplementedError(
            f"a TPU cannot hold a {dtype} tensor. Use 32 bits, or run with JAX_PLATFORMS=cpu"
        )


def put(array: np.ndarray | jax.Array, target: Any) -> jax.Array:
    check_dtype(array.dtype, target)
    with jax.enable_x64(True):
        return jax.device_put(array, target)
