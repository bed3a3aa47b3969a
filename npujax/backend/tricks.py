"""The three places where npujax writes to memory that is not its own, for want of an interface.

Each checks on first use that what it assumes still holds, and raises `BrokenTrick` if not.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

storage_at: Callable[[int, torch.device, int], Any] = torch._C._construct_storage_from_data_pointer


class BrokenTrick(RuntimeError):
    pass


def _verify(holds: bool, purpose: str) -> None:
    if not holds:
        raise BrokenTrick(
            f"npujax cannot {purpose} with torch {torch.__version__} on Python {platform.python_version()}, "
            "whose internals differ from what it knows. Use the versions that its README lists"
        )


def rebase(storage: UntypedStorage, address: int, nbytes: int) -> None:
    """Change a storage's address and size, for every tensor on it. Python has no call that does."""
    _write_fields(storage, _storage_fields(), (address, nbytes))


def _write_fields(storage: UntypedStorage, offsets: list[int], values: tuple[int, int]) -> None:
    for offset, value in zip(offsets, values):
        ctypes.c_int64.from_address(storage._cdata + offset).value = value


@functools.cache
def _storage_fields() -> list[int]:
    """Where torch's C++ keeps the two, as found in a storage that owns nothing."""
    marks, others = (0x1234_5678_9A00, 0x0FED_CBA9_8765), (0x4000, 24)
    probe = storage_at(marks[0], torch.device("cpu"), marks[1])
    fields = list((ctypes.c_int64 * 10).from_address(probe._cdata))
    _verify(all(mark in fields for mark in marks), "resize an npu storage")
    _write_fields(probe, offsets := [8 * fields.index(mark) for mark in marks], others)
    _verify((probe.data_ptr(), probe.nbytes()) == others, "resize an npu storage")
    return offsets


@functools.cache
def tensor_with_index(index: int, dtype: torch.dtype) -> Tensor:
    """A tensor that claims to be on `npu:index`. DLPack is the one way to get any index but 0 from Python."""
    kinds, purpose = torch.utils.dlpack.DLDeviceType, f"make tensors on npu:{index}"
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(16, dtype=torch.uint8, device="cpu"))
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    fields = (ctypes.c_int32 * 3).from_address(address + ctypes.sizeof(ctypes.c_void_p))
    _verify(fields[:] == [kinds.kDLCPU, 0, 1], purpose)  # The device's type and index, and the rank.
    fields[:2] = [kinds.kDLExtDev, index]
    tensor = torch.from_dlpack(capsule)
    _verify(tensor.device == torch.device("npu", index), purpose)
    return tensor.view(dtype)


async def _awaits(x: Any) -> None:
    await x


def _resumes(fn: Callable[..., Any]) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(fn) if instruction.opname == "RESUME"]


def without_first_check(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Python looks for signals before a function's first `try`, unless it seems to follow an `await`."""
    own, known = _resumes(fn), [(instruction.arg or 0) & 3 for instruction in _resumes(_awaits)]
    _verify(len(own) == 1 and known == [0, 3], "keep Ctrl-C from aborting the process")
    code = bytearray(fn.__code__.co_code)
    code[own[0].offset + 1] = known[1]
    fn.__code__ = fn.__code__.replace(co_code=bytes(code))
    return fn
