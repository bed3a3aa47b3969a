"""`torch_npu.profiler`: torch's profiler under Ascend's signatures.

A trace has each op as it is recorded, and `npujax::compile` and `npujax::execute` where graphs run.
"""

from __future__ import annotations

import contextlib
import enum
import os
import socket
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerAction

from npujax.npu import devices
from npujax.runtime.recorder import recorder

__all__ = [
    *("AiCMetrics", "ExportType", "HostSystem", "ProfilerAction", "ProfilerActivity", "ProfilerLevel"),
    *("_ExperimentalConfig", "profile", "schedule", "supported_activities", "tensorboard_trace_handler"),
]

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = enum.Enum("ExportType", "Text Db")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache "
    "MemoryAccess AiCoreNone",
)

_torch_schedule = torch.profiler.schedule


class _ExperimentalConfig:
    """Chooses among a card's counters, and changes nothing here."""

    def __init__(self, *args: Any, **options: Any) -> None:
        vars(self).update(options)


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    return _torch_schedule(
        wait=wait,
        active=active,
        warmup=warmup,
        repeat=repeat,
        skip_first=skip_first,
        skip_first_wait=skip_first_wait,
    )


class profile(torch.profiler.profile):
    """torch's profiler records nothing without the CPU, so the ops appear whatever `activities` says."""

    def __init__(self, *, activities: Any = None, experimental_config: Any = None, **options: Any) -> None:
        options.pop("use_cuda", None)
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)
        self._with_npu = set(activities or ()) != {ProfilerActivity.CPU}
        if not set(activities or ()) <= supported_activities():
            warnings.warn(
                f"Only CPU and NPU can be profiled, so both are, and not {activities}", stacklevel=2
            )

    def start_trace(self) -> None:
        """Earlier work is finished first, so that it stays out of the trace."""
        devices.init()
        devices.synchronize()
        super().start_trace()
        if self._with_npu:
            recorder.executor.span = torch.profiler.record_function

    def stop_trace(self) -> None:
        try:
            devices.synchronize()
        finally:
            recorder.executor.span = contextlib.nullcontext
            super().stop_trace()


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Writes each trace to `<dir_name>/<worker>_<time>_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json`."""
    if worker_name is not None and Path(worker_name).name != worker_name:
        raise ValueError(f"worker_name becomes part of a folder's name, so it cannot be {worker_name!r}")

    def write(profiler: profile) -> None:
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        folder = Path(dir_name or ".", f"{worker}_{time.time_ns()}_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        profiler.export_chrome_trace(str(folder / "trace_view.json"))

    return write
