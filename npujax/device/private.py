"""The private torch calls that the device rests on. `tests/device/test_private.py` pins each down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

Key = torch._C.DispatchKey
_CPU = torch._C.DispatchKeySet(Key.CPU)

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
storage_at = torch._C._construct_storage_from_data_pointer
_blank_tensor = torch._C._acc.create_empty_tensor


def register_backend(name: str, module: Any, guard: Any) -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, None, guard)


def backend_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def metadata_kernel(op: OpOverload) -> Callable[..., Any]:
    """The CPU kernel of an op that touches only sizes, strides and the storage pointer."""
    redispatch = op._handle.redispatch_boxed
    return lambda *args, **kwargs: redispatch(_CPU, *args, **kwargs)


set_storage = metadata_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
) -> Tensor:
    return set_storage(_blank_tensor((0,), dtype), storage, 0, shape, stride)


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
