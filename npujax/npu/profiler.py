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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.profiler import ProfilerAction

from npujax.npu import devices, thread_profiles
from npujax.runtime.recorder import recorder

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")

# The values are facts from _constant.py in Ascend/pytorch.
ExportType = enum.StrEnum("ExportType", "Text Db")
HostSystem = enum.StrEnum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")


class ProfilerLevel(enum.StrEnum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics(enum.StrEnum):
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    AiCoreNone = "ACL_AICORE_NONE"


_torch_schedule = torch.profiler.schedule
_TRACE = Path("ASCEND_PROFILER_OUTPUT", "trace_view.json")


def _chosen(name: str, given: Any, choices: Any) -> list[Any]:
    """As in torch_npu, a bad choice only warns."""
    given = given if isinstance(given, list) else [] if given is None else [given]
    if unknown := [x for x in given if x not in list(choices)]:
        warnings.warn(f"{name} cannot be {unknown}. Choose from {', '.join(choices)}", stacklevel=3)
    return [x for x in given if x not in unknown]


@dataclass
class _ExperimentalConfig:
    """Chooses among a card's counters, and changes nothing here."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: Any = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        _chosen("profiler_level", self.profiler_level, ProfilerLevel)
        _chosen("aic_metrics", self.aic_metrics, AiCMetrics)
        _chosen("host_sys", self.host_sys, HostSystem)
        self.export_type = _chosen("export_type", self.export_type, ExportType) or [ExportType.Text]


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return set(ExportType)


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

    _tracing: ClassVar[profile | None] = None

    def __init__(
        self,
        *,
        activities: Any = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=on_trace_ready,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            custom_trace_id_callback=custom_trace_id_callback,
            **options,
        )
        self._of_threads: list[Any] = []
        self._with_npu = set(activities or ()) != {ProfilerActivity.CPU}
        if not set(activities or ()) <= supported_activities():
            warnings.warn(
                f"Only CPU and NPU can be profiled, so both are, and not {activities}", stacklevel=2
            )

    @staticmethod
    def enable_profiler_in_child_thread(
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        thread_profiles.start(
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
        )

    @staticmethod
    def disable_profiler_in_child_thread() -> None:
        try:
            devices.synchronize()
        finally:
            events = thread_profiles.stop()
            if (tracing := profile._tracing) is not None:
                tracing._of_threads += events

    def start_trace(self) -> None:
        """Earlier work is finished first, so that it stays out of the trace."""
        devices.init()
        devices.synchronize()
        super().start_trace()
        self._of_threads, profile._tracing = [], self
        if self._with_npu:
            recorder.executor.span = torch.profiler.record_function

    def stop_trace(self) -> None:
        try:
            devices.synchronize()
        finally:
            recorder.executor.span = contextlib.nullcontext
            profile._tracing = None
            super().stop_trace()
        if thread_profiles.are_running():
            warnings.warn(
                "The trace lacks the threads that have not yet disabled their profilers", stacklevel=2
            )
        if self._of_threads:
            for event in self._of_threads:
                thread_profiles.shift(event, -self._started())
            self._of_threads = [event for event in self._of_threads if event.time_range.start >= 0]
            self.events().extend(self._of_threads)

    def export_chrome_trace(self, path: str, *args: Any, **kwargs: Any) -> None:
        super().export_chrome_trace(path, *args, **kwargs)
        if self._of_threads:
            thread_profiles.add_to_trace(path, self._of_threads, self._started())

    def _started(self) -> int:
        return self.profiler.kineto_results.trace_start_ns()  # type: ignore[union-attr]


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
        trace = Path(dir_name or ".", f"{worker}_{time.time_ns()}_ascend_pt", _TRACE)
        trace.parent.mkdir(parents=True)
        profiler.export_chrome_trace(str(trace))

    return write


def analyse(profiler_path: str, max_process_number: int = 320, export_type: Any = None) -> None:
    """A card's raw data has to be parsed. A trace is complete here when it is written, so this only looks for one."""
    if ExportType.Db in _chosen("export_type", export_type, ExportType):
        warnings.warn("analyse: npujax writes the trace as JSON, and no database", stacklevel=2)
    if not any(Path(profiler_path).rglob(str(_TRACE))):
        raise FileNotFoundError(f"analyse: there is no trace of npujax's under {profiler_path}")
