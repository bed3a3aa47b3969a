"""The module that is both `torch.npu` and `torch_npu.npu`. Importing it does not import JAX."""

import torch

from npujax.npu import random, utils
from npujax.npu.devices import (
    current_device,
    device,
    device_count,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from npujax.npu.graphs import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from npujax.npu.options import config, conv, is_jit_compile_false, matmul, set_compile_mode, set_option
from npujax.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from npujax.npu.utils import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    get_soc_version,
    is_support_inf_nan,
    npu_check_overflow,
)
from npujax.settings import CubeMathType

_lazy_init = init  # torch calls this before it makes the first npu tensor.


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.float32, *([torch.bfloat16] if is_bf16_supported() else [])]


def __getattr__(name: str) -> object:
    if name == "_initialized":  # Activation checkpointing saves the RNG state only if this is true.
        return is_initialized()
    raise AttributeError(f"module 'torch.npu' has no attribute {name!r}")
