"""The names outside `torch.npu` that only raise."""

from __future__ import annotations

from typing import Any

from npujax.npu.refusals import needs_card

_ascend_graphs = needs_card("it works on the graphs of Ascend's own compiler")
_timings = needs_card("it measures the card's speed")


@_ascend_graphs
def readable_cache(cache_bin: Any, print_output: bool = True, file: Any = None) -> None: ...
@_timings
def get_cycles_per_ms() -> None: ...
@_timings
def dump_baseline() -> None: ...
@needs_card("the extension links against CANN. Give its ops Python bodies instead")
def NpuExtension(name: str, sources: Any, *args: Any, **kwargs: Any) -> None: ...


@needs_card("RPC sends device memory through a channel of CANN's")
class NPUTensorPipeRpcBackendOptions:
    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        device_maps: Any = None,
        devices: Any = None,
        _transports: Any = None,
        _channels: Any = None,
    ) -> None: ...
    def set_device_map(self, to: str, device_map: Any) -> None: ...
    def set_devices(self, devices: Any) -> None: ...
