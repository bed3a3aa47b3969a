"""The values of `quant_mode` with which the 950 turns sorted tokens into small floats or int4.

Each mode follows the reference in upstream's test of `npu_moe_init_routing_v2`, except that int4 follows int8.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.quantisation import blocks, floats, integers
from npujax.lowering.ascend.quantisation.blocks import Blocks, Microscaling
from npujax.lowering.ascend.quantisation.floats import E2M1, E4M3, E5M2, E8M0, HIF8
from npujax.lowering.aten.arithmetic import quotient
from npujax.lowering.by_name import expect

INT4, HIF8_BY_TENSOR = 13, 7
_BLOCK, _LEAST_PEAK = 128, 1e-4

Quantised = tuple[Array, Array]


def _no_scales(rows: Array) -> Array:
    return jnp.zeros(len(rows), jnp.float32)


def _mx_float8(rows: Array, kind: str, least: float = 0.0) -> Quantised:
    sizes = jnp.abs(rows.astype(jnp.float32))
    if rows.dtype == jnp.float16:  # The peak is found among values that were cut to bf16.
        sizes = lax.bitcast_convert_type(lax.bitcast_convert_type(sizes, jnp.int32) >> 16 << 16, jnp.float32)
    cuts = [blocks.mx_blocks(rows, 1)]
    y, powers = Microscaling(kind, scale_alg=1).in_blocks(rows, cuts, jnp.maximum(sizes, least))
    return y, lax.bitcast_convert_type(powers, E8M0)


def _powers_of_two(rows: Array, kind: str, least: float = 0.0) -> Quantised:
    sizes = jnp.maximum(jnp.abs(rows.astype(jnp.float32)), least)
    y, powers = Microscaling(kind, scale_alg=1).in_blocks(rows, [Blocks(1, rows.shape[1], _BLOCK)], sizes)
    return y, floats.decode(powers, E8M0)


def _by_block(rows: Array, kind: str) -> Quantised:
    rows, cut = rows.astype(jnp.float32), Blocks(1, rows.shape[1], _BLOCK, unit=2)
    scale = quotient(blocks.peaks(rows, [cut]), floats.LARGEST[kind])
    y = floats.encode(quotient(rows, cut.spread(jnp.where(scale == 0, 1, scale))), kind)
    return y, blocks.paired(scale, 1)


def _int4(rows: Array) -> Quantised:
    rows = rows.astype(jnp.float32)
    scale = quotient(jnp.abs(rows).max(1, initial=0), integers.largest("int4"))
    y = integers.saturated(quotient(rows, jnp.where(scale == 0, 1, scale)[:, None]), "int4")
    return floats.as_bytes(integers.pack_int4_in_bytes(y)), scale


MODES: dict[int, Callable[[Array], Quantised]] = {
    2: partial(_mx_float8, kind=E5M2),
    3: partial(_mx_float8, kind=E4M3),
    4: partial(_powers_of_two, kind=E5M2),
    5: partial(_powers_of_two, kind=E4M3),
    6: lambda rows: (floats.encode(rows, HIF8, saturate=False), _no_scales(rows)),
    HIF8_BY_TENSOR: lambda rows: (floats.encode(rows, HIF8), _no_scales(rows)),
    8: lambda rows: integers.quantise_rows(rows.astype(jnp.float32), HIF8),
    9: Microscaling(E2M1).along,
    11: partial(_by_block, kind=E5M2),
    12: partial(_by_block, kind=E4M3),
    INT4: _int4,
    14: partial(_powers_of_two, kind=E5M2, least=_LEAST_PEAK),
    15: partial(_powers_of_two, kind=E4M3, least=_LEAST_PEAK),
    16: partial(_mx_float8, kind=E5M2, least=_LEAST_PEAK),
    17: partial(_mx_float8, kind=E4M3, least=_LEAST_PEAK),
}


def quantised(rows: Array, quant_mode: int, scale: Array | None) -> Quantised:
    """Two of the modes first multiply by `scale`."""
    if quant_mode == HIF8_BY_TENSOR:
        expect(scale is not None and scale.shape == (1,), "quant_mode 7 needs a scale of one element")
    elif quant_mode == INT4:
        wanted = (1, rows.shape[1])
        expect(scale is None or scale.shape == wanted, f"scale must have the shape {wanted}")
    else:
        scale = None
    return MODES[quant_mode](rows if scale is None else rows.astype(jnp.float32) * scale)
