"""The device guard, which torch's C++ asks for the device type several times in each op."""

from __future__ import annotations

from typing import Any

from npujax.backend import private, tricks


class Guard(private.DeviceGuard):
    def __init__(self) -> None:
        super().__init__()
        tricks.answer_natively(self)

    @private.hidden_from_dynamo
    def type_(self) -> Any:
        return private.DEVICE_TYPE
