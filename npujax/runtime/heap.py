"""Getting along with glibc's malloc, from which XLA's CPU back end takes all its memory.

glibc maps a block of 32 MiB or more afresh each time, and each of its pages then costs a fault. For a ResNet, whose
scratch memory XLA would ask for in one piece, that is a sixth of every call.
"""

from __future__ import annotations

import ctypes
import math
import re

import numpy as np

BLOCK = 30 << 20
"""The size of the pieces in which a program takes its scratch memory."""

_LARGEST_ARRAY = BLOCK * 3 // 4
"""XLA pads some arrays, and logs a warning for each that no block can hold."""
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(complex<)?[a-z]+(\d+)")


def encourage_reuse() -> None:
    """Once glibc has seen a block freed, it keeps others of that size. See M_MMAP_THRESHOLD in mallopt(3)."""
    np.empty(BLOCK, np.uint8)


def fits_in_blocks(stablehlo: str) -> bool:
    """Whether each array of a program does, even if XLA widens it to 32 bits."""
    return all(
        math.prod(map(int, shape.split("x")[:-1])) * max(int(bits) // 8, 4) * (2 if pair else 1)
        <= _LARGEST_ARRAY
        for shape, pair, bits in set(_TENSOR.findall(stablehlo))
    )


def release_free_memory() -> None:
    """glibc keeps what a thread has freed, hundreds of MB for a model, where the other threads cannot use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
