"""`torch.accelerator` in terms of `torch.npu`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from npujax.backend import private
from npujax.npu import devices, memory, streams


def _exchange_device(index: int) -> int:
    before = devices.current_device()
    devices.select(index)
    return before


CALLS: dict[str, Callable[..., Any]] = {
    "getDeviceIndex": devices.current_device,
    "setDeviceIndex": devices.select,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "synchronizeDevice": devices.synchronize,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "isAllocatorInitialized": lambda: True,
    "emptyCache": memory.empty_cache,
    "getDeviceStats": memory.memory_stats_as_nested_dict,
    "getMemoryInfo": memory.mem_get_info,
    "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
    "resetPeakStats": memory.reset_peak_memory_stats,
}


@private.hidden_from_dynamo
def _call(fn: Callable[..., Any], *args: Any) -> Any:
    """Dynamo itself asks for the current stream, whenever it starts on a frame."""
    return fn(*args)


def call(owner: Any, name: str) -> Callable[..., Any]:
    return functools.partial(_call, CALLS[name.removeprefix("_accelerator_")])
