"""Every attribute of torch that npujax sets, by the milestone at which it does so.

A patch is the last resort, for where neither a kernel nor a hook reaches. `tests/patches/test_table.py` has a
program for each row that works with the patch and fails without it.
"""

from __future__ import annotations

import torch

from npujax.backend import lifecycle, pinned
from npujax.checks.order import host_buffers
from npujax.config import chips
from npujax.patches import accelerator, as_cuda, flex, labels, machinery, named, saving, sharing, tensors
from npujax.patches.patching import Patch, around, value

_RANDOM_AND_FILLED = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")

TABLE = {
    lifecycle.registered: [
        Patch(
            "methods",
            {"torch.Tensor": "npu npu_format_cast npu_format_cast_"},
            tensors.method,
            "torch_npu adds these. The `npu` that torch would generate takes the current device for npu:0.",
        ),
        Patch(
            "namespaces",
            {"torch:ops.npu": "__class__", "torch:ops.atb": "__class__"},
            value(machinery.LoadingNamespace),
            "Defining the ops imports JAX, so it waits until one is looked up.",
        ),
        Patch(
            "generators",
            {"torch": "Generator"},
            machinery.generator_class,
            "torch's C++ makes no generator for a Python device.",
        ),
        Patch(
            "generic streams",
            {"torch": "Stream Event"},
            machinery.generic_class,
            "For a Python device, torch's own do nothing, so a wait that is made with them would go unseen.",
        ),
        Patch(
            "accelerator",
            {"torch._C": [f"_accelerator_{name}" for name in accelerator.CALLS]},
            accelerator.call,
            "`torch.accelerator` needs an allocator and a device guard that knows streams and indices.",
        ),
        Patch(
            "new storage",
            {"torch.UntypedStorage": "__new__"},
            around(tensors.new_storage),
            "torch's C++ would call the allocator that the device lacks, and crash.",
        ),
    ],
    lifecycle.requested: [
        Patch("cann version", {"torch.version": "cann"}, value(chips.CANN_VERSION), "torch_npu adds it."),
        Patch(
            "sending tensors",
            {"torch.multiprocessing.reductions": "reduce_tensor"},
            sharing.reducer,
            "torch would move the storage to the host's shared memory. torch_npu replaces this too.",
        ),
        Patch(
            "pinned factories",
            {
                "torch": [
                    *(f"{name}{like}" for name in _RANDOM_AND_FILLED for like in ("", "_like")),
                    *("tensor", "empty_strided", "arange", "randperm"),
                ],
                "torch.Tensor": "new_empty new_zeros new_ones new_full",
            },
            around(pinned.factory),
            "There is no pinned allocator. A CPU kernel for `empty` would serve too, but it would put Python "
            "into every CPU allocation, which about doubles the time of a small model's step.",
        ),
    ],
    lifecycle.loaded: [
        Patch(
            "swap_tensors",
            {"torch.utils": "swap_tensors"},
            around(host_buffers.swap_tensors),
            "It refuses a tensor with weak references, and npujax holds one while a pinned copy is under way.",
        ),
        Patch(
            "storage methods",
            {"torch.UntypedStorage": "new clone resize_ __getitem__ _write_file _set_from_file _byteswap"},
            around(tensors.storage_method),
            "They would call the allocator, read the made-up address, or hand it out unnoticed.",
        ),
        Patch(
            "dlpack device",
            {"torch.Tensor": "__dlpack_device__"},
            around(tensors.dlpack_device),
            "torch does not know the device under its new name.",
        ),
        Patch(
            "dlpack export",
            {
                "torch._C": "_to_dlpack _to_dlpack_versioned",
                "torch": "to_dlpack",
                "torch.utils.dlpack": "to_dlpack",
            },
            around(tensors.to_dlpack),
            "Otherwise the import searches all objects for the owner of the address, and misses frozen ones.",
        ),
        Patch(
            "dlpack import",
            {"torch._C": "_from_dlpack"},
            around(tensors.from_dlpack),
            "The tensor has to be on its owner's storage before views are taken, or an op looks for overlap.",
        ),
        Patch(
            "backward",
            {"torch.autograd": "_engine_run_backward", "torch.autograd.graph": "_engine_run_backward"},
            around(machinery.backward),
            "The engine starts its device threads once, perhaps before the device was registered, and only "
            "for npu:0.",
        ),
        Patch(
            "printing",
            {"torch._tensor_str": "_tensor_str"},
            around(tensors.print_from_the_host),
            "Formatting runs a dozen small ops, each of which would be a compile.",
        ),
        Patch(
            "lazy modules",
            {"torch.nn.parameter.UninitializedTensorMixin": "shape"},
            value(property(tensors.lazy_shape)),
            "A lazy module's parameter hides its shape, which the kernels that move it need.",
        ),
        Patch(
            "double",
            {"torch.Tensor": "double"},
            around(tensors.double),
            "Ascend casts to float32 instead. A kernel that did so would disagree with FakeTensor.",
        ),
        Patch("to double", {"torch.Tensor": "to"}, around(tensors.to_double), "As for `double`."),
        Patch(
            "named tensors",
            {"torch.Tensor": "to"},
            around(named.move),
            "torch lets no tensor with names into a Python kernel.",
            until="2.13",
        ),
        Patch(
            "saving formats",
            {"torch._utils": "get_tensor_metadata"},
            around(tensors.save_format),
            "Only C++ can register metadata for a device's tensors.",
        ),
        Patch(
            "loading formats",
            {"torch._utils": "set_tensor_metadata"},
            around(tensors.load_format),
            "Likewise.",
        ),
        Patch(
            "default compiler",
            {"torch._TorchCompileInductorWrapper": "__call__"},
            around(machinery.default_compiler),
            "Inductor cannot generate code for this device.",
        ),
        Patch(
            "flex attention",
            {"torch.nn.attention.flex_attention": "_validate_device"},
            around(flex.validate_device),
            "torch has a fixed list of the devices that may run it, and torch_npu lifts that too.",
            until="2.16",
        ),
        Patch(
            "flex autocast",
            {f"{flex.OPERATORS}:flex_attention{way}": "py_kernels" for way in ("", "_backward")},
            flex.with_autocast,
            "A higher-order operator has its own table of kernels, which the device's fallthrough is not in.",
            until="2.16",
        ),
        Patch(
            "flex gradients",
            {f"{flex.OPERATORS}:flex_attention_backward": "py_kernels"},
            flex.with_captured_gradients,
            "torch's kernel goes by `requires_grad`, which the tensors in a compiled graph have lost.",
            until="2.16",
        ),
    ],
    lifecycle.switched: [
        Patch(
            "current device",
            {"torch.Tensor": "to new_tensor", "torch": "tensor as_tensor asarray"},
            around(tensors.on_current_device),
            "For a plain `npu` these ask the guard for the current device, and a Python guard always says 0.",
        ),
    ],
    lifecycle.audited: [
        Patch(
            "parameter labels",
            {"torch.nn.Parameter": "__new__"},
            around(labels.new_parameter),
            "The breakdown of the peak has to know a parameter, even one that no module or optimizer has.",
        ),
        Patch(
            "gradient labels",
            {"torch.autograd": "_engine_run_backward", "torch.autograd.graph": "_engine_run_backward"},
            around(labels.backward),
            "Likewise for a gradient, and torch has no hook that sees them all.",
        ),
    ],
    lifecycle.hollowed: [
        Patch(
            "kept checkpoints",
            {"torch": "save"},
            around(saving.save),
            "A run on shapes alone would overwrite a real checkpoint with placeholders.",
        ),
    ],
    lifecycle.transferred: [
        Patch(
            "cuda names",
            as_cuda.COUNTERPARTS,
            as_cuda.counterpart,
            "`transfer_to_npu` answers them with the npu's.",
        ),
        Patch(
            "cuda keywords",
            {
                "torch": as_cuda.FACTORIES,
                "torch.fft": "fftfreq rfftfreq",
                "torch.amp": "custom_fwd custom_bwd",
                "torch.UntypedStorage": "__new__",
            },
            around(as_cuda.translate_keywords),
            "`device='cuda'` means the npu.",
        ),
        Patch(
            "cuda arguments",
            {
                "torch": "set_default_device is_autocast_enabled get_autocast_dtype",
                "torch.Tensor": "to type new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
                "torch.serialization": "default_restore_location",
                "torch.autocast": "__init__",
                "torch.utils._device.DeviceContext": "__init__",
            },
            around(as_cuda.translate_all),
            "These also take the device by position.",
        ),
        Patch(
            "cuda streams",
            {"torch": "Stream Event"},
            as_cuda.translating_class,
            "So do these, which have to stay classes.",
        ),
        Patch(
            "cuda scaler",
            {"torch.amp.GradScaler": "__init__"},
            around(as_cuda.scaler),
            "It may be asked for cuda, which is also its default before torch 2.16.",
        ),
        Patch(
            "no scripting",
            {"torch.jit": "script"},
            as_cuda.unscripted,
            "Scripted code would not see these patches.",
            until="2.16",
        ),
    ],
}

if torch.distributed.is_available():
    from npujax.distributed import backend, calls
    from npujax.patches import distributed

    TABLE[lifecycle.registered] += [
        Patch(
            "hccl query",
            {"torch.distributed": "is_hccl_available"},
            value(backend.is_hccl_available),
            "torch_npu adds it.",
        ),
        Patch(
            "default backend",
            {"torch.distributed.distributed_c10d.BackendConfig": "__init__"},
            around(distributed.gloo_unless_named),
            "Without a named backend, a CPU program would get a group for the npu alone.",
        ),
        Patch(
            "new groups",
            {"torch.distributed.distributed_c10d": "_new_process_group_helper"},
            around(distributed.new_group),
            "A group needs finishing, and torch has no hook for a new one.",
        ),
        Patch(
            "cpu jobs",
            {"torch._C": "_get_accelerator"},
            around(distributed.no_accelerator_in_a_cpu_job),
            "`barrier(device_ids=...)` and `fully_shard` without a mesh go to whatever accelerator there is.",
        ),
        Patch(
            "meshes",
            {"torch.distributed.device_mesh": "split_group"},
            around(distributed.new_groups_for_a_mesh),
            "A mesh splits a world that is bound to a device, and Gloo can hang there.",
            until="2.16",
        ),
    ]
    TABLE[lifecycle.loaded] += [
        Patch(
            "group methods",
            {"torch.distributed.ProcessGroup": calls.METHODS},
            around(calls.through_the_dispatcher),
            "The dispatcher drops PREMUL_SUM's factor, and returns a stand-in for a Python `Work` that never "
            "completes. A Python `ProcessGroup` would keep both, but cannot share a group with Gloo.",
        ),
        Patch(
            "ddp",
            {"torch.nn.parallel.DistributedDataParallel": "_pre_forward"},
            around(distributed.pinned_memory_for_ddp),
            "The reducer uploads its map of used parameters from pinned memory, which it asks for in C++.",
        ),
    ]
    TABLE[lifecycle.transferred] += [
        Patch(
            "nccl",
            {
                "torch.distributed": "init_process_group new_group init_device_mesh",
                "torch.distributed.device_mesh": "init_device_mesh",
                "torch.distributed.device_mesh.DeviceMesh": "__init__",
                "torch.nn.parallel.DistributedDataParallel": "__init__",
            },
            around(as_cuda.translate_all),
            "`nccl` means `hccl`.",
        ),
        Patch(
            "nccl query",
            {"torch.distributed": "is_nccl_available"},
            value(backend.is_hccl_available),
            "Likewise.",
        ),
    ]
