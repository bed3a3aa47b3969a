"""The private torch calls that the device rests on. `tests/device/test_private.py` pins each down."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

Key = torch._C.DispatchKey
_CPU = torch._C.DispatchKeySet(Key.CPU)

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
without_subclasses = torch._C.DisableTorchFunctionSubclass
op_names = torch._C._dispatch_get_all_op_names
storage_at: Callable[[int, torch.device, int], Any] = torch._C._construct_storage_from_data_pointer
_blank_tensor = torch._C._acc.create_empty_tensor


def register_backend(name: str, module: Any, guard: Any) -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, None, guard)
    torch.utils.generate_methods_for_privateuse1_backend(
        for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
    )


def backend_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def hidden_from_dynamo(fn: F) -> F:
    """Keep torch.compile from tracing a kernel that runs between two of its graphs. Free at each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def metadata_kernel(op: OpOverload) -> Callable[..., Any]:
    """The CPU kernel of an op that touches only sizes, strides and the storage pointer."""
    redispatch = op._handle.redispatch_boxed
    return functools.partial(redispatch, _CPU)


set_storage = metadata_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int = 0,
) -> Tensor:
    index = storage.device.index
    blank = _view_of(_template(index, dtype), [0], [1]) if index else _blank_tensor((0,), dtype)
    return set_storage(blank, storage, offset, shape, stride)


_view_of = metadata_kernel(torch.ops.aten.as_strided.default)


@functools.cache
def _template(index: int, dtype: torch.dtype) -> Tensor:
    """A tensor that claims to be on `npu:index`. DLPack is the one way to get any index but 0 from Python."""
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(16, dtype=torch.uint8, device="cpu"))
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device_field = (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))
    device_field[:] = [torch.utils.dlpack.DLDeviceType.kDLExtDev, index]
    return torch.from_dlpack(capsule).view(dtype)


def note_factories() -> None:
    """Have `with torch.device(...)` learn torch's factories before any is replaced by a wrapper."""
    from torch.utils._device import _device_constructors

    _device_constructors()


def has_kernel(op: OpOverload, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that only TorchScript knows, such as `add.int`."""
    return torch._C._dispatch_has_kernel(op.name())


def call_kernel(op: OpOverload, key: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(key, *args, **kwargs)


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def aot_backend(compiler: Callable[..., Any]) -> Callable[..., Any]:
    """A Dynamo backend that hands `compiler` the forward and backward graphs, in ATen ops."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
