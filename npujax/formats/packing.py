"""Every internal format is one recipe: pad, split axes into blocks, transpose, merge leading axes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from npujax.formats.ids import FIXED_C0, INTERNAL, Format
from npujax.graph import Type

Shape = tuple[int, ...]
_N0 = 16


@dataclass(frozen=True)
class Packing:
    format: Format
    logical: Shape
    lifted: Shape
    """The logical shape at the rank that the format is defined for."""
    blocks: tuple[int | None, ...]
    """For each lifted axis, the size of the blocks that it is split into."""
    order: tuple[int, ...]
    """The permutation of the split axes."""
    merged: int = 1
    """How many leading axes become one at the end."""

    @property
    def padded(self) -> Shape:
        return tuple(n if block is None else n + -n % block for n, block in zip(self.lifted, self.blocks))

    @property
    def split(self) -> Shape:
        pairs = zip(self.padded, self.blocks)
        return tuple(m for n, block in pairs for m in ((n,) if block is None else (n // block, block)))

    @property
    def transposed(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    @property
    def stored(self) -> Shape:
        return (math.prod(self.transposed[: self.merged]), *self.transposed[self.merged :])

    @property
    def ragged(self) -> tuple[tuple[int, int, int], ...]:
        """For each padded axis: where its two halves lie in `transposed`, and its true length."""
        found, axis = [], 0
        for n, block in zip(self.lifted, self.blocks):
            if block is not None and n % block:
                found.append((self.order.index(axis), self.order.index(axis + 1), n))
            axis += 1 if block is None else 2
        return tuple(found)

    def __repr__(self) -> str:
        return f"{self.format}{list(self.logical)}->{list(self.stored)}"


def _lift(shape: Shape, rank: int) -> Shape:
    """Below the rank, the first axis is C. Above it, the surplus axes join the last one."""
    if len(shape) < rank:
        return (1, *shape, *(1,) * rank)[:rank]
    return (*shape[: rank - 1], math.prod(shape[rank - 1 :]))


@functools.lru_cache(maxsize=4096)
def packing(type_: Type) -> Packing:
    format_, shape = type_.layout, type_.shape
    recipe = functools.partial(Packing, format_, shape)
    if INTERNAL[format_] is Format.ND:
        c0 = FIXED_C0.get(format_, 32 if type_.dtype.itemsize == 1 else 16)
        matrix = (*shape, 1, 1)[: max(len(shape), 2)]
        m = len(matrix) - 2
        return recipe(matrix, (*(None,) * m, _N0, c0), (*range(m), m + 2, m, m + 1, m + 3))
    match format_:
        case Format.NC1HWC0:
            return recipe(_lift(shape, 4), (None, 16, None, None), (0, 1, 3, 4, 2))
        case Format.FRACTAL_Z:
            return recipe(_lift(shape, 4), (_N0, 16, None, None), (2, 4, 5, 0, 1, 3), 3)
        case Format.NDHWC:
            return recipe(_lift(shape, 5), (None,) * 5, (0, 2, 3, 4, 1))
        case Format.NDC1HWC0:
            return recipe(_lift(shape, 5), (None, 16, None, None, None), (0, 3, 1, 4, 5, 2))
        case _:
            return recipe(_lift(shape, 5), (_N0, 16, None, None, None), (4, 2, 5, 6, 0, 1, 3), 4)


def physical(type_: Type) -> Type:
    """The type of the array that holds a value of this type."""
    return type_ if type_.layout is None else Type(packing(type_).stored, type_.dtype)
