"""Format ids and families."""

from __future__ import annotations

import enum
import operator
from typing import Any


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


FIXED_C0 = {
    Format.FRACTAL_NZ_C0_16: 16,
    Format.FRACTAL_NZ_C0_32: 32,
    Format.FRACTAL_NZ_C0_2: 2,
    Format.FRACTAL_NZ_C0_4: 4,
    Format.FRACTAL_NZ_C0_8: 8,
}

INTERNAL = {
    **dict.fromkeys((Format.NC1HWC0, Format.FRACTAL_Z), Format.NCHW),
    **dict.fromkeys((Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
    **dict.fromkeys((Format.FRACTAL_NZ, *FIXED_C0), Format.ND),
}
"""The formats that move data, each with its base format."""

BASE = (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)
"""The formats that are only labels on row-major data."""


def layout_of(format_: Format) -> Format | None:
    return format_ if format_ in INTERNAL else None


def parse(op: str, value: Any) -> Format:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{op}: a format is an int or a torch_npu.Format, but got {value!r}")
    known = sorted((*BASE, *INTERNAL))
    if operator.index(value) not in known:
        listing = ", ".join(f"{format_.name} ({format_.value})" for format_ in known)
        raise RuntimeError(f"{op}: unknown format type {operator.index(value)}; the formats are {listing}")
    return Format(operator.index(value))
