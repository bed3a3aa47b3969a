"""The modules of `torch_npu`, and where each of their names is defined. See `npujax.npu.paths`.

The paths are facts from test/torch_npu_schema.json in Ascend/pytorch.
"""

_NPU, _EXTRAS, _HARNESS = "npujax.npu", "npujax.npu.extras", "npujax.harness"
_AMP, _OPTIM, _PROFILER, _TUNING = (f"{_NPU}.{name}" for name in ("amp", "optim", "profiler", "tuning"))
_ABSENT, _COMPILERS, _PARALLEL = (f"{_EXTRAS}.{name}" for name in ("absent", "compilers", "parallel"))

_DUMPS = "init_dump set_dump finalize_dump"
_COMBINED = {f"{_EXTRAS}.combined": "npu_combine_tensors get_part_combined_tensor is_combined_tensor_valid"}
_C10D = {"npujax.distributed.backend": "is_hccl_available", _TUNING: "reinit_process_group"}
_COUNTERS = (
    "_ExperimentalConfig AiCMetrics ExportType HostSystem ProfilerLevel supported_ai_core_metrics "
    "supported_export_type supported_profiler_level"
)
_PROFILE = "profile supported_activities tensorboard_trace_handler"
_OPTIMIZERS = {
    **{name.lower(): name for name in ("Adadelta", "Adam", "AdamP", "AdamW", "Lamb", "RMSprop", "SGD")},
    **{"bert_adam": "BertAdam", "optim_base": "OptimizerBase", "rmsprop_tf": "RMSpropTF"},
}

PATHS = {
    "npu.aclnn.backends": {f"{_NPU}.aclnn": "version"},
    "npu.amp.autocast_mode": {_AMP: "autocast custom_fwd custom_bwd"},
    "npu.amp.common": {_AMP: "amp_definitely_not_available"},
    "npu.amp.grad_scaler": {_AMP: "GradScaler OptState"},
    "npu.autocast_utils": {
        _AMP: "get_amp_supported_dtype is_autocast_enabled set_autocast_enabled get_autocast_dtype "
        "set_autocast_dtype"
    },
    "npu.mstx": {_NPU: "mstx"},
    "npu.npu_config": {
        _NPU: f"{_DUMPS} set_option set_aoe set_compile_mode is_jit_compile_false set_mm_bmm_format_nd "
        "get_mm_bmm_format_nd set_device_limit get_device_limit set_stream_limit get_stream_limit "
        "reset_stream_limit"
    },
    "npu.npugraph_ex": {_COMPILERS: "compile_fx register_replacement"},
    "npu.npugraph_ex.inference": {_COMPILERS: "cache_compile", _ABSENT: "readable_cache"},
    "npu.npugraph_ex.scope": {_TUNING: "limit_core_num deterministic"},
    "npu.graphs": {_TUNING: "super_kernel_scope_begin super_kernel_scope_end"},
    "npu.utils": {
        _NPU: "set_device current_device device device_of synchronize is_bf16_supported stream set_stream "
        "current_stream default_stream StreamContext set_sync_debug_mode get_sync_debug_mode",
        f"{_NPU}.refusals": f"{_DUMPS} check_uce_in_memory stress_detect "
        "obfuscation_initialize obfuscation_calculate obfuscation_finalize",
        _TUNING: "ipc_collect set_op_timeout_ms current_blas_handle",
    },
    "distributed": {
        **_C10D,
        "torch.distributed": "is_available",
        "npujax.distributed.uneven": "all_gather_into_tensor_uneven reduce_scatter_tensor_uneven",
    },
    "distributed.distributed_c10d": _C10D,
    "distributed.fsdp": {"torch.distributed.fsdp": "fully_shard"},
    "distributed.pipelining": {_PARALLEL: "pipeline"},
    "distributed.rpc.options": {_ABSENT: "NPUTensorPipeRpcBackendOptions"},
    "distributed.run": {_PARALLEL: "parse_args"},
    "distributed.tensor.experimental": {f"{_EXTRAS}.context_parallel": "context_parallel"},
    "jit": {_COMPILERS: "optimize=fast_gelu_pass"},
    "jit.fusion_pass.fast_gelu": {_COMPILERS: "fast_gelu_pass"},
    "jit.register_fusion_pattern": {_COMPILERS: "optimize=fast_gelu_pass"},
    "multiprocessing.reductions": {f"{_NPU}.sharing": "rebuild_npu_event rebuild_npu_tensor"},
    "optim": {_OPTIM: " ".join(f"NpuFused{name}" for name in _OPTIMIZERS.values())},
    **{f"optim.npu_fused_{file}": {_OPTIM: f"NpuFused{name}"} for file, name in _OPTIMIZERS.items()},
    "profiler": {_PROFILER: f"{_PROFILE} {_COUNTERS} ProfilerAction ProfilerActivity schedule"},
    "profiler.dynamic_profile": {f"{_EXTRAS}.dynamic_profile": "init step start set_state"},
    "profiler.experimental_config": {_PROFILER: _COUNTERS},
    "profiler.profiler": {_PROFILER: f"{_PROFILE} analyse"},
    "profiler.profiler_interface": {_PROFILER: "supported_activities"},
    "profiler.scheduler": {_PROFILER: "ProfilerAction Schedule=schedule"},
    "testing.common_distributed": {
        f"{_HARNESS}.common_distributed": "TEST_SKIPS TestSkip init_pg with_comms",
        f"{_HARNESS}.common_utils": "skipIfUnsupportMultiNPU",
    },
    "testing.common_methods_invocations": {
        f"{_HARNESS}.samples": "sample_inputs_median_custom sample_inputs_normal_tensor_second"
    },
    "testing.common_utils": {
        f"{_HARNESS}.common_utils": "Baseline SkipIfNoLapack SkipIfNotGteCANNVersion SkipIfNotRegistered "
        "SupportedDevices check_operators_in_prof create_common_tensor create_dtype_tensor freeze_rng_state "
        "get_npu_device is_iterable iter_indices set_npu_device test_2args_broadcast",
        _ABSENT: "dump_baseline get_cycles_per_ms",
    },
    "testing.decorator": {
        f"{_HARNESS}.decorator": "Dtypes Formats feed_data gen_op_input gen_ops_testcase "
        "instantiate_ops_tests instantiate_tests"
    },
    "testing.testcase": {f"{_HARNESS}.testcase": "TestCase run_tests"},
    "utils": {
        **_COMBINED,
        f"{_NPU}.utils": "get_cann_version",
        f"{_EXTRAS}.training": "FlopsCounter save_async set_thread_affinity reset_thread_affinity",
    },
    "utils.collect_env": {
        f"{_EXTRAS}.collect_env": "SystemEnv check_directory_path_readable check_path_owner_consistent "
        "get_cann_version get_env_info get_pretty_env_info get_torch_npu_install_path get_torch_npu_version "
        "main pretty_str"
    },
    "utils.combine_tensors": _COMBINED,
    "utils.cpp_extension": {_ABSENT: "NpuExtension"},
    "utils.profiler": {f"{_EXTRAS}.step_profile": "Profile Singleton"},
    "utils.serialization": {"torch": "load", f"{_EXTRAS}.training": "save_async"},
    "utils.syncbatchnorm": {_PARALLEL: "SyncBatchNorm"},
}

LATE = {"HiFloat8Tensor": f"{_EXTRAS}.hifloat8", "matmul_checksum": f"{_EXTRAS}.training"}
"""Names of `torch_npu` itself whose modules are imported on demand."""
