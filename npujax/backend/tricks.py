"""The three places where npujax writes to memory that is not its own, for want of an interface.

Each checks on first use that what it assumes still holds, and raises `BrokenTrick` if not.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

T = TypeVar("T")

storage_at: Callable[[int, torch.device, int], Any] = torch._C._construct_storage_from_data_pointer
_from_dlpack = torch._C._from_dlpack  # Before it is patched to look for the memory's owner.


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
    tensor = _from_dlpack(capsule)
    _verify(tensor.device == torch.device("npu", index), purpose)
    return tensor.view(dtype)


_RETURN_20_AND_0 = {
    "x86_64": "b814000000 31d2 c3",  # mov eax, 20; xor edx, edx; ret
    "aarch64": "80028052 010080d2 c0035fd6",  # mov w0, 20; mov x1, 0; ret
}
"""For each processor that jaxlib runs on. 20 is PrivateUse1, and to C++ these two registers are at once that
device type, its device 0, and the default stream of that device."""

GUARD_SLOTS = {
    "type": 0,
    "exchangeDevice": 1,
    "getDevice": 2,
    "getStream": 5,
    "getNewStream": 8,
    "exchangeStream": 9,
}
"""The virtual methods of `DeviceGuardImplInterface` that would ask Python for the device type."""

_Vtable = ctypes.c_void_p * 64
_HEADER = 2  # A vtable has an offset and a `type_info` before its first method.


def _executable(code: bytes) -> int:
    """The address of a page that holds this code, for the life of the process."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(code)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(_immortal(page))))
    if ctypes.CDLL(None, use_errno=True).mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "npujax, like XLA, needs to make memory executable")
    return address.value or 0


def _immortal(x: T) -> T:
    """torch may still call the guard while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))
    return x


def answer_natively(guard: Any) -> None:
    """Have a Python device guard give its constant answers without entering Python.

    torch asks for them where an exception aborts the process. And pybind11 runs signal handlers on its way to
    any Python method, where that method cannot catch what they raise.
    """
    purpose, word = "keep Ctrl-C from aborting the process", ctypes.sizeof(ctypes.c_void_p)
    code = _RETURN_20_AND_0.get(platform.machine().replace("arm64", "aarch64"), "")
    _verify(bool(code) and int(guard.type_()) == 20, purpose)
    this = ctypes.c_void_p.from_address(
        id(guard) + object.__basicsize__
    )  # pybind11's pointer to the C++ object.
    pointer = ctypes.c_void_p.from_address(this.value or 0)
    vtable = _immortal(_Vtable(*_Vtable.from_address((pointer.value or 0) - _HEADER * word)))
    _verify(ctypes.PYFUNCTYPE(ctypes.c_int8, ctypes.c_void_p)(vtable[_HEADER] or 0)(this) == 20, purpose)
    answer = _executable(bytes.fromhex(code))
    for slot in GUARD_SLOTS.values():
        vtable[_HEADER + slot] = answer
    pointer.value = ctypes.addressof(vtable) + _HEADER * word
