"""The calls that only a real card can answer. Each has torch_npu's signature, and raises an error that says why."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def refused(why: str) -> Callable[[T], T]:
    """For a function or a class that is only a signature. `tools/surface.py` looks for the attribute `refusal`."""

    def decorate(declared: Any) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"{declared.__qualname__} is not modelled by npujax: {why}")

        if isinstance(declared, type):
            declared.__new__ = staticmethod(functools.wraps(declared.__init__)(refuse))  # type: ignore[misc, method-assign]
        else:
            declared = functools.wraps(declared)(refuse)
        declared.refusal = why
        return declared

    return decorate


def needs_card(why: str) -> Callable[[T], T]:
    return refused(f"it needs a real card, because {why}")


_dumps = needs_card("CANN writes the dump from inside its kernels")
_faults = needs_card("it finds or repairs faults of the hardware")
_pools = needs_card("it hands device memory to another allocator, and XLA owns the memory here")
_obfuscates = needs_card("the keys are in the card's trusted execution environment")


@_dumps
def init_dump() -> None: ...
@_dumps
def set_dump(cfg_file: Any) -> None: ...
@_dumps
def finalize_dump() -> None: ...
@_faults
def check_uce_in_memory(device_id: int) -> None: ...
@_faults
def stress_detect(detect_type: str = "aic") -> None: ...
@_faults
def stop_device(device_id: int) -> None: ...
@_faults
def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None: ...
@needs_card("it reads the load of the hardware")
def utilization(device: Any = None) -> None: ...
@needs_card("it gives a handle into CANN's runtime")
def npurt() -> None: ...
@_obfuscates
def obfuscation_initialize(
    hidden_size: int,
    tp_rank: int,
    cmd: int,
    *,
    data_type: Any = None,
    model_obf_seed_id: int = 0,
    data_obf_seed_id: int = 0,
    thread_num: int = 4,
    obf_coefficient: float = 1.0,
) -> None: ...
@_obfuscates
def obfuscation_calculate(fd: Any, x: Any, param: Any, *, obf_coefficient: float = 1.0) -> None: ...
@_obfuscates
def obfuscation_finalize(fd_to_close: Any) -> None: ...


@_pools
class NPUPluggableAllocator:
    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None: ...


@_pools
def change_current_allocator(allocator: Any) -> None: ...
