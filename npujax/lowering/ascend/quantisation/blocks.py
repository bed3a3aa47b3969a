"""Values that share a scale in blocks, and the microscaling (MX) formats, whose scales are powers of two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.quantisation import floats
from npujax.lowering.ascend.quantisation.floats import E2M1, E4M3, E5M2, FLOAT4, LARGEST
from npujax.lowering.aten.arithmetic import quotient
from npujax.lowering.by_name import expect, expect_one_of

MX_KINDS = (*FLOAT4, E5M2, E4M3)
MX_BLOCK = 32

_MANTISSA, _BIAS, _NAN = 23, 127, 0xFF


class Blocks(NamedTuple):
    """One axis, cut into blocks that each have a slot in a table of scales."""

    axis: int
    length: int
    size: int
    unit: int = 1
    """Slots come in runs of this many."""
    ends: Array | None = None
    """Where groups end. Each starts a new run, and leaves room for the one that it may have cut short."""

    @property
    def slots(self) -> int:
        span = self.size * self.unit
        runs = -(-self.length // span) if self.ends is None else self.length // span + len(self.ends)
        return runs * self.unit

    def _slot_of_each(self, ends: Array) -> Array:
        position = jnp.arange(self.length)
        group = jnp.searchsorted(ends, position, side="right", method="compare_all")
        start = jnp.pad(ends, (1, 0))[group]
        first = (start // (self.size * self.unit) + group) * self.unit
        return jnp.where(group < len(ends), first + (position - start) // self.size, self.slots)

    def peaks(self, sizes: Array) -> Array:
        """The largest of the magnitudes in each block. Zero for a slot that has none."""
        if self.ends is not None:
            rows = jnp.moveaxis(sizes, self.axis, 0)
            found = jax.ops.segment_max(rows, self._slot_of_each(self.ends), self.slots)
            return jnp.moveaxis(jnp.maximum(found, 0), 0, self.axis)
        rows = jnp.moveaxis(sizes, self.axis, -1)
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, self.slots * self.size - self.length)])
        return jnp.moveaxis(rows.reshape(*rows.shape[:-1], self.slots, self.size).max(-1), -1, self.axis)

    def spread(self, table: Array) -> Array:
        """Each position's entry. Zero for those in no group."""
        least = -(-self.length // self.size) if self.ends is None else self.slots
        expect(
            least <= table.shape[self.axis] <= self.slots,
            f"{self.length} values in blocks of {self.size} need {self.slots} scales, "
            f"but got {table.shape[self.axis]}",
        )
        if self.ends is not None:
            return jnp.take(table, self._slot_of_each(self.ends), self.axis, fill_value=0)
        return lax.slice_in_dim(jnp.repeat(table, self.size, self.axis), 0, self.length, axis=self.axis)


def peaks(x: Array, cuts: Sequence[Blocks]) -> Array:
    sizes = jnp.abs(x)
    for cut in cuts:
        sizes = cut.peaks(sizes)
    return sizes


def spread(table: Array, cuts: Sequence[Blocks]) -> Array:
    for cut in cuts:
        table = cut.spread(table)
    return table


def mx_blocks(x: Array, axis: int, ends: Array | None = None, size: int = MX_BLOCK) -> Blocks:
    expect(-x.ndim <= axis < x.ndim, f"axis {axis} is out of range for {x.shape}")
    return Blocks(axis % x.ndim, x.shape[axis], size, 2, ends)


def paired(table: Array, axis: int) -> Array:
    """As MX scales are stored: each two neighbours along `axis` lie side by side, on a new last axis."""
    shape = (*table.shape[:axis], table.shape[axis] // 2, 2, *table.shape[axis + 1 :])
    return jnp.moveaxis(table.reshape(shape), axis + 1, -1)


def unpaired(table: Array, axis: int) -> Array:
    """`axis` is one of the result's."""
    expect(table.ndim > 1 and table.shape[-1] == 2, f"MX scales come in pairs, but got {table.shape}")
    axis %= table.ndim - 1
    shape = (*table.shape[:axis], 2 * table.shape[axis], *table.shape[axis + 1 : -1])
    return jnp.moveaxis(table, -1, axis + 1).reshape(shape)


class Microscaling(NamedTuple):
    """A way to quantise to an MX format, by the names of the ops' arguments."""

    kind: str
    round_mode: str = "rint"
    scale_alg: int | None = 0
    dst_type_max: float | None = 0.0

    def _exponents(self, peak: Array) -> Array:
        """Algorithm 0 is the OCP standard's, under which a peak may saturate. The others round the scale up."""
        expect_one_of(f"scale_alg for {self.kind}", self.scale_alg or 0, (0, 2 if self.kind == E2M1 else 1))
        largest = (self.scale_alg == 2 and self.dst_type_max) or LARGEST[self.kind]
        if self.scale_alg:
            bits = lax.bitcast_convert_type(quotient(peak, largest), jnp.int32)
            biased = (bits + (1 << _MANTISSA) - 1) >> _MANTISSA
        else:
            biased = (lax.bitcast_convert_type(peak, jnp.int32) >> _MANTISSA) - int(math.log2(largest))
        return jnp.where(jnp.isfinite(peak), jnp.maximum(biased, 0), _NAN)

    def in_blocks(self, x: Array, cuts: Sequence[Blocks], sizes: Array | None = None) -> tuple[Array, Array]:
        """The elements, and each block's scale as a biased exponent in uint8. `sizes` may set the peaks instead."""
        x = x.astype(jnp.float32)
        biased = self._exponents(peaks(x if sizes is None else sizes, cuts))
        inverse = floats.decode(
            jnp.where(biased == _NAN, _NAN, 2 * _BIAS - biased).astype(jnp.uint8), floats.E8M0
        )
        return floats.encode(x * spread(inverse, cuts), self.kind, self.round_mode), biased.astype(jnp.uint8)

    def along(
        self, x: Array, axis: int = -1, ends: Array | None = None, size: int = MX_BLOCK
    ) -> tuple[Array, Array]:
        cut = mx_blocks(x, axis, ends, size)
        y, scale = self.in_blocks(x, [cut])
        return y, paired(scale, cut.axis)
