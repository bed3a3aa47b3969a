"""Reading and changing a tensor's storage format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from npujax.backend import devices, private
from npujax.config import settings
from npujax.config.chips import FIRST_GENERATION
from npujax.config.dtype_codes import NAMES
from npujax.formats import rules
from npujax.formats.ids import INTERNAL, Format, layout_of, parse
from npujax.formats.packing import physical
from npujax.runtime.recorder import recorder
from npujax.tensor.geometry import contiguous, fills, geometry_of
from npujax.tensor.memory import align
from npujax.tensor.storage import allocate, read, storage_of, with_layout, wrap
from npujax.tensor.transfer import expect_npu

_TAG = "npujax_format"


def operand(tensor: Tensor) -> rules.Operand:
    storage = storage_of(tensor)
    return rules.Operand(tuple(tensor.shape), storage.format, storage.type, tensor.is_contiguous())


def _is_intercepted(x: object) -> bool:
    """A function mode, such as that of a CPU reference run, may stand in for these calls on CPU tensors."""
    return isinstance(x, Tensor) and x.is_cpu and has_torch_function_unary(x)


@private.hidden_from_dynamo
def get_npu_format(input: Tensor) -> Format:
    """The format of the tensor's storage, which its views share."""
    if _is_intercepted(input):
        return handle_torch_function(get_npu_format, (input,), input)
    expect_npu("get_npu_format", input)
    return storage_of(input).format


def get_storage_size(input: Tensor) -> int:
    """The number of elements in the tensor's whole storage, padding included."""
    expect_npu("get_storage_size", input)
    return physical(storage_of(input).type).nbytes // input.itemsize


def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    pin_memory: bool | None = None,
    acl_format: int = Format.ND,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    """An uninitialised tensor in this format, whatever `allow_internal_format` says."""
    op = "empty_with_format"
    if pin_memory:
        raise RuntimeError(f"{op}: only dense CPU tensors can be pinned")
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"{op}: the npu device has no {layout} tensors")
    devices.init()
    geometry = geometry_of(torch.empty(size, dtype=dtype, device="meta"))
    with recorder.on(devices.index_of(device)):
        align((base_addr_aligned_kb or 0) << 10)
        return allocate(geometry, rules.allocated_format(op, parse(op, acl_format), geometry[1]))


def _target(op: str, input: Tensor, acl_format: Any, shape: Sequence[int]) -> Format:
    wanted = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else parse(op, acl_format)
    return rules.cast_format(op, get_npu_format(input), wanted, tuple(shape), settings.current())


def _check_hints(op: str, **hints: int | torch.dtype | None) -> None:
    """They choose the width of a card's tiles, on which no value depends."""
    for name, hint in hints.items():
        if not (hint is None or isinstance(hint, torch.dtype) or hint in NAMES):
            raise RuntimeError(f"{op}: {name} must stand for a dtype, but got {hint!r}")
        if hint is not None and (chip := settings.current().chip).family in FIRST_GENERATION:
            raise RuntimeError(f"{op}: the cast of an {chip.name} takes no {name}")


def converted(input: Tensor, acl_format: int, customize_dtype: int | None, input_dtype: int | None) -> Tensor:
    _check_hints("npu_format_cast", customize_dtype=customize_dtype, input_dtype=input_dtype)
    target = _target("npu_format_cast", input, acl_format, input.shape)
    return wrap(with_layout(read(input), layout_of(target)), contiguous(input.dtype, input.shape), target)


def npu_format_cast(
    input: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, *, input_dtype: Any = None
) -> Tensor:
    """The same values in another format, given by its id or by a tensor that has it.

    Between base formats no data moves: the input is relabelled and returned, as on Ascend.
    """
    if _is_intercepted(input):
        return handle_torch_function(npu_format_cast, (input,), input, acl_format)
    op = "npu_format_cast"
    expect_npu(op, input)
    hints = {"customize_dtype": customize_dtype, "input_dtype": input_dtype}
    if torch.compiler.is_compiling() and not isinstance(acl_format, Tensor):
        return torch.ops.npu.npu_format_cast(input, int(acl_format), **hints)
    storage = storage_of(input)
    wanted = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else parse(op, acl_format)
    if wanted is storage.format or (wanted not in INTERNAL and storage.format not in INTERNAL):
        storage.format = wanted
        return input
    return torch.ops.npu.npu_format_cast(input, int(wanted), **hints)


@private.hidden_from_dynamo
def npu_format_cast_(
    input: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, *, input_dtype: Any = None
) -> Tensor:
    """Convert the tensor's whole storage, for all its views. Given a tensor, copy its values instead."""
    if _is_intercepted(input):
        return handle_torch_function(npu_format_cast_, (input,), input, acl_format)
    op = "npu_format_cast_"
    expect_npu(op, input)
    _check_hints(op, customize_dtype=customize_dtype, input_dtype=input_dtype)
    if isinstance(acl_format, Tensor):
        expect_npu(op, acl_format)
        return input.copy_(acl_format)
    with recorder.on(input.device.index):
        storage = storage_of(input)
        held = geometry_of(input) if fills(geometry_of(input), storage.nbytes) else storage.geometry
        storage.recast(held, _target(op, input, acl_format, held[1]))
        recorder.step()
    return input


def saved_tag(tensor: Tensor) -> dict[str, bool]:
    """What `torch.save` notes about the storage's format. Plain torch ignores keys that it does not know."""
    storage = storage_of(tensor)
    dtype, shape, stride = storage.geometry
    if storage.format is rules.default_format(len(shape)):
        return {}
    fields = (storage.format.name, str(dtype), *(",".join(map(str, numbers)) for numbers in (shape, stride)))
    return {"/".join((_TAG, *fields)): True}


def restore_tag(tensor: Tensor, metadata: dict[str, bool]) -> None:
    for key in (key for key in metadata if key.startswith(f"{_TAG}/")):
        _, name, dtype, *numbers = key.split("/")
        shape, stride = (tuple(int(n) for n in text.split(",") if n) for text in numbers)
        geometry = (getattr(torch, dtype.removeprefix("torch.")), shape, stride)
        with recorder.on(tensor.device.index):
            if not fills(geometry, storage_of(tensor).nbytes):
                raise RuntimeError(f"torch.load: the saved format {key!r} does not fit its storage")
            storage_of(tensor).recast(geometry, parse("torch.load", Format[name]))
