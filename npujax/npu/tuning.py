"""The calls that only tune a card. They check their arguments and keep what a getter reads, and change no value."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from npujax.backend import private
from npujax.config import settings
from npujax.npu import devices, options

Limits = dict[str, int]

_device_limits: dict[int, Limits] = {}
_stream_limits: weakref.WeakKeyDictionary[Any, Limits] = weakref.WeakKeyDictionary()
_attention = dict.fromkeys(("flash", "math", "mem_efficient"), True)

# The names and types are facts from npu/graphs.py in Ascend/pytorch.
_OPTIMIZE_OPTIONS = {
    **dict.fromkeys(("preload_code", "split_mode", "stream_fusion", "constant_codegen"), int),
    **dict.fromkeys(("dcci_before_kernel_start", "dcci_after_kernel_end", "dcci_disable_on_kernel"), list),
    **{"auto_op_parallel": int, "early_start": int, "opt_extend": str},
    **{"aggressive_opt_strategies": dict, "ubuf_lock_ignore_kernel": list},
}
_DEBUG_OPTIONS = {
    **dict.fromkeys(("debug_sync_all", "debug_op_exec_trace", "debug_cross_core_sync_check"), int),
    **{"debug_per_op_max_core_num": int, "debug_extend": str},
}


def _expect(kind: type, **arguments: Any) -> None:
    for name, x in arguments.items():
        if not isinstance(x, kind) or (kind is int and isinstance(x, bool)):
            raise TypeError(f"{name} must be of type {kind.__name__}, but got {x!r}")


def _counts(**arguments: Any) -> None:
    _expect(int, **arguments)
    for name, x in arguments.items():
        if x < 0:
            raise ValueError(f"{name} must not be negative, but got {x}")


def _timeline(stream: Any) -> Any:
    if not hasattr(stream, "npu_stream"):
        raise TypeError(f"Expected an npu stream, but got {stream!r}")
    return stream._timeline


def _limits(cube_num: int, vector_num: int) -> Limits:
    """-1 leaves a limit as it is."""
    given = {name: n for name, n in {"cube": cube_num, "vector": vector_num}.items() if n != -1}
    _counts(**{f"{name}_num": n for name, n in given.items()})
    return {f"{name}_core_num": n for name, n in given.items()}


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    _expect(int, device=device)
    if _device_limits:
        raise RuntimeError("set_device_limit: torch_npu allows one call in a process, and this is the second")
    _device_limits[devices.index_of(device)] = _limits(cube_num, vector_num)


def get_device_limit(device: int) -> Limits:
    _expect(int, device=device)
    chip = settings.current().chip
    return _limits(chip.cube_cores, chip.vector_cores) | _device_limits.get(devices.index_of(device), {})


def set_stream_limit(stream: Any, cube_num: int = -1, vector_num: int = -1) -> None:
    _stream_limits.setdefault(_timeline(stream), {}).update(_limits(cube_num, vector_num))


def get_stream_limit(stream: Any) -> Limits:
    timeline = _timeline(stream)
    return get_device_limit(timeline.device) | _stream_limits.get(timeline, {})


def reset_stream_limit(stream: Any) -> None:
    _stream_limits.pop(_timeline(stream), None)


@contextlib.contextmanager
def limit_core_num(op_aicore_num: int, op_vectorcore_num: int, stream: Any = None) -> Iterator[None]:
    _counts(op_aicore_num=op_aicore_num, op_vectorcore_num=op_vectorcore_num)
    if stream is not None:
        _timeline(stream)
    yield


@contextlib.contextmanager
def deterministic(level: int) -> Iterator[None]:
    _counts(level=level)
    yield


def set_aoe(dump_path: str) -> None:
    os.makedirs(dump_path, exist_ok=True)
    options.set_option({"autotune": "enable", "autotunegraphdumppath": dump_path})


def set_op_timeout_ms(timeout: int) -> None:
    _counts(timeout=timeout)


def set_data_preprocess_stream(self: Any, is_data_preprocess_stream: bool = False) -> None:
    _expect(bool, is_data_preprocess_stream=is_data_preprocess_stream)


@private.breaks_graphs
def _subscribe_report(op_stream: Any) -> None:
    """A card needs a thread for the stream's host functions. Here the caller runs them."""
    _timeline(op_stream)


_unsubscribe_report = _subscribe_report


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    if scope_name is not None and not (isinstance(scope_name, str) and scope_name.strip()):
        raise RuntimeError(f"A super kernel's scope needs a name, or None, but got {scope_name!r}")


super_kernel_scope_end = super_kernel_scope_begin


def super_kernel_optimize(self: Any, optimize_options: Any = None, debug_options: Any = None) -> None:
    for given, known in ((optimize_options, _OPTIMIZE_OPTIONS), (debug_options, _DEBUG_OPTIONS)):
        if not isinstance(given, dict | None):
            raise RuntimeError(f"super_kernel_optimize takes dicts of options, but got {given!r}")
        for name, value in (given or {}).items():
            if name not in known:
                raise RuntimeError(
                    f"super_kernel_optimize has no option {name!r}. Choose from {sorted(known)}"
                )
            if not isinstance(value, known[name]):
                raise RuntimeError(f"{name} must be of type {known[name].__name__}, but got {value!r}")


def reinit_process_group(group: Any = None, rebuild_link: bool = True) -> Any:
    """A card rebuilds its links after a fault. The group's links here stay as they are."""
    torch.distributed.get_backend(group)  # For its error.
    return (group or torch.distributed.group.WORLD) if rebuild_link else None


def empty_virt_addr_cache() -> None:
    """npujax keeps no such cache."""


def current_blas_handle() -> None:
    """torch_npu's too only warns."""
    warnings.warn("current_blas_handle gives None, because an NPU has no BLAS library to hold", stacklevel=2)


def ipc_collect() -> None:
    """No device memory is shared between processes."""


def _attention_switch(kind: str) -> tuple[Any, Any]:
    def enable(enabled: bool) -> None:
        _attention[kind] = bool(enabled)

    return enable, lambda: _attention[kind]


enable_flash_sdp, flash_sdp_enabled = _attention_switch("flash")
enable_math_sdp, math_sdp_enabled = _attention_switch("math")
enable_mem_efficient_sdp, mem_efficient_sdp_enabled = _attention_switch("mem_efficient")
