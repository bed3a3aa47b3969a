"""The module that is both `torch.npu` and `torch_npu.npu`. Importing it does not import JAX."""

import sys
from collections.abc import Callable

from npujax.backend import generator
from npujax.backend.devices import in_bad_fork as _is_in_bad_fork
from npujax.checks.order.waits import get_sync_debug_mode, set_sync_debug_mode
from npujax.config.settings import CubeMathType
from npujax.npu import aclnn, amp, memory, random, tensor_types, utils
from npujax.npu.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from npujax.npu.deterministic import (
    _get_deterministic_level,
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    set_deterministic_level,
)
from npujax.npu.devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from npujax.npu.graph_handlers import NpuGraphOpHandler, register_npu_graph_handler
from npujax.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
    make_graphed_callables,
)
from npujax.npu.markers import mstx
from npujax.npu.memory import (
    MemPool,
    NPUPluggableAllocator,
    caching_allocator_alloc,
    caching_allocator_delete,
    change_current_allocator,
    empty_cache,
    empty_virt_addr_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_host_memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_host_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
    use_mem_pool,
)
from npujax.npu.options import (
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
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
from npujax.npu.refusals import (
    check_uce_in_memory,
    finalize_dump,
    init_dump,
    npurt,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    restart_device,
    set_dump,
    stop_device,
    stress_detect,
    utilization,
)
from npujax.npu.streams import (
    Event,
    ExternalEvent,
    ExternalStream,
    Stream,
    StreamContext,
    SyncLaunchStream,
    _launch_host_func,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from npujax.npu.tuning import (
    _subscribe_report,
    _unsubscribe_report,
    current_blas_handle,
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    get_device_limit,
    get_stream_limit,
    ipc_collect,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    reset_stream_limit,
    set_aoe,
    set_device_limit,
    set_op_timeout_ms,
    set_stream_limit,
    super_kernel_scope_begin,
    super_kernel_scope_end,
)
from npujax.npu.utils import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    get_soc_version,
    is_support_inf_nan,
    npu_check_overflow,
)

globals().update(tensor_types.TYPES)
sys.modules.update(
    {f"torch.npu.{name}": globals()[name] for name in ("aclnn", "amp", "memory", "random", "utils")}
)

_lazy_init = init  # torch calls this before it makes the first npu tensor.


def _lazy_call(fn: Callable[[], object], **kwargs: object) -> None:
    """Nothing here has to wait for the device to start."""
    fn()


def __getattr__(name: str) -> object:
    if name == "_initialized":  # Activation checkpointing saves the RNG state only if this is true.
        return is_initialized()
    if name == "default_generators":
        return tuple(map(generator.default_of, range(device_count())))
    raise AttributeError(f"module 'torch.npu' has no attribute {name!r}")
