"""Sorting tokens by expert, and merging the experts' results back.

Each token makes k choices of an expert. A choice is numbered by its place in the flattened (tokens, k) table,
and is given a slot: a row of the sorted tokens. The slot of a choice that was dropped is -1.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.moe import quant_modes
from npujax.lowering.ascend.quantisation import factors, floats
from npujax.lowering.ascend.quantisation.integers import dtype_named, quantise, quantise_rows
from npujax.lowering.ascend.quantisation.operands import expect_broadcast, expect_floats, expect_rank
from npujax.lowering.aten.sorting import sort
from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.checks import in_bounds, require
from npujax.lowering.registry import lowering
from npujax.precision import Precision

_PLAIN, _STATIC, _DYNAMIC = -1, 0, 1
_LAST = jnp.iinfo(jnp.int32).max


def stable_order(experts: Array) -> Array:
    return sort(experts.ravel(), dim=0, descending=False)[1].astype(jnp.int32)


def inverse_order(order: Array) -> Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def take_rows(x: Array, index: Array) -> Array:
    """Zeros where the index is out of range."""
    if not len(x):
        return jnp.zeros((*index.shape, *x.shape[1:]), x.dtype)
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def choices_per_token(x: Array, experts: Array) -> int:
    expect(x.ndim == 2, f"the tokens must be a matrix, but got {x.shape}")
    expect(experts.dtype.kind == "i", f"the experts must be integers, but got {experts.dtype}")
    expect(
        experts.ndim in (1, 2) and len(experts) == len(x),
        f"the experts {experts.shape} must have a row for each of {len(x)} tokens",
    )
    return experts.shape[1] if experts.ndim == 2 else 1


def _check_slots(slots: Array, limit: int) -> None:
    expect(slots.dtype.kind in "iu", f"the indices of the rows must be integers, but got {slots.dtype}")
    require((slots >= -1) & (slots < limit), IndexError, f"row {{}} is out of bounds for {limit} rows", slots)


@lowering(
    schema="""npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,
    bool padded_mode=False) -> (Tensor, Tensor)""",
    grad=(0,),
)
def token_permute(tokens: Array, indices: Array, num_out_tokens: int | None) -> tuple[Array, Array]:
    k, order = choices_per_token(tokens, indices), stable_order(indices)
    expect(
        (num_out_tokens or 0) >= -len(order), f"num_out_tokens cannot drop more than all {len(order)} rows"
    )
    return take_rows(tokens, order[: num_out_tokens or None] // k), inverse_order(order)


@lowering(
    schema="""npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,
    bool padded_mode=False, int[]? restore_shape=None) -> Tensor""",
    grad=True,
    ignores={"restore_shape": "applies only with padded_mode, which raises"},
)
def token_unpermute(permuted_tokens: Array, sorted_indices: Array, probs: Array | None) -> Array:
    """The rows that `num_out_tokens` cut off count as zeros."""
    expect(permuted_tokens.ndim == 2, f"permuted_tokens must be a matrix, but got {permuted_tokens.shape}")
    expect(sorted_indices.ndim == 1, f"sorted_indices must be a vector, but got {sorted_indices.shape}")
    _check_slots(sorted_indices, max(len(permuted_tokens), len(sorted_indices)))
    if probs is None:
        return take_rows(permuted_tokens, sorted_indices)
    expect(
        probs.ndim == 2 and probs.size == sorted_indices.size,
        f"probs {probs.shape} must be a matrix with an element for each of {sorted_indices.size} indices",
    )
    return (take_rows(permuted_tokens, sorted_indices.reshape(probs.shape)) * probs[..., None]).sum(1)


@lowering(
    schema="""npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num)
    -> (Tensor, Tensor, Tensor)""",
    precision=Precision.EXACT,
)
def init_routing(x: Array, row_idx: Array, expert_idx: Array, active_num: int) -> tuple[Array, Array, Array]:
    """Here `row_idx` numbers the choices, column by column."""
    k, order = choices_per_token(x, expert_idx), stable_order(expert_idx)
    expect(row_idx.shape == expert_idx.shape, f"row_idx must be {expert_idx.shape}, but got {row_idx.shape}")
    expect(active_num >= 0, f"active_num must not be negative, but got {active_num}")
    choices = in_bounds(row_idx.ravel(), row_idx.size, 0).astype(jnp.int32)[order]
    return take_rows(x, choices[: active_num * k] % len(x)), inverse_order(choices), expert_idx.ravel()[order]


class Routing(NamedTuple):
    order: Array
    """The choices, sorted by expert."""
    slots: Array
    """By choice."""
    tokens: Array
    """By slot, and -1 if it is empty."""
    experts: Array
    """By slot, counted from the first active expert."""
    counts: Array
    """By active expert, before any choice is dropped."""


def _route(x: Array, expert_idx: Array, active: range, limit: int, capacity: int | None) -> Routing:
    """With a `capacity`, each expert has that many slots. Otherwise they are packed, `limit` at most."""
    k, chosen = choices_per_token(x, expert_idx), expert_idx.ravel()
    order = stable_order(jnp.where(chosen < active.start, _LAST, chosen))
    expert = chosen[order] - active.start
    kept = (expert >= 0) & (expert < (len(active) or _LAST))
    counts = jnp.zeros(len(active), jnp.int64).at[expert].add(1, mode="drop", wrap_negative_indices=False)
    slot = jnp.arange(len(order))
    if capacity is None:
        total = min(limit, len(order)) if limit > 0 else len(order)
    else:
        expect(active and capacity > 0, "drop_pad_mode 1 needs a positive expert_num and expert_capacity")
        rank = slot - take_rows(counts.cumsum() - counts, expert)
        total, slot, kept = len(active) * capacity, expert * capacity + rank, kept & (rank < capacity)
    slot = jnp.where(kept, slot, -1).astype(jnp.int32)

    def by_slot(values: Array) -> Array:
        empty = jnp.full(total, -1, values.dtype)
        return empty.at[slot].set(values, mode="drop", wrap_negative_indices=False)

    by_choice = jnp.zeros_like(slot).at[order].set(slot)
    return Routing(order, by_choice, by_slot(order // k), by_slot(expert), counts)


def _expand(
    x: Array, routing: Routing, quant_mode: int, scale: Array | None, offset: Array | None
) -> tuple[Array, Array]:
    """The sorted tokens, and the scale of each."""
    rows, no_scale = take_rows(x, routing.tokens), jnp.zeros(len(routing.tokens), jnp.float32)
    if quant_mode == _PLAIN:
        expect(scale is None or scale.shape == (len(x),), f"scale must have the shape ({len(x)},)")
        return rows, no_scale if scale is None else take_rows(scale, routing.tokens)
    rows = rows.astype(jnp.float32)
    if quant_mode == _STATIC:
        expect(scale is not None and scale.size == 1, "static quantisation needs a scale of one element")
        assert scale is not None
        expect_broadcast(rows.shape, scale=scale, offset=offset)
        return jnp.where(routing.tokens[:, None] < 0, 0, quantise(rows, scale, offset)), no_scale
    if scale is not None and x.size:
        shapes = [(count, x.shape[1]) for count in (1, len(routing.counts))]
        expect_one_of("the shape of scale", scale.shape, shapes)
        rows *= scale if len(scale) == 1 else take_rows(scale, routing.experts)
    return quantise_rows(rows)


def _mx_scales(x: Array, kind: str, scale: Array) -> Array:
    wanted = (len(x), -(-x.shape[1] // (32 if kind == floats.E2M1 else 64)), 2)
    expect(scale.shape == wanted and scale.itemsize == 1, f"tokens in {kind} need MX scales of {wanted}")
    return floats.as_bytes(scale)


def _by_expert(rows: Array, experts: int, capacity: int | None) -> Array:
    return rows if capacity is None else rows.reshape(experts, capacity, rows.shape[1])


@lowering(
    schema="""npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None,
    int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0,
    int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1,
    int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    precision=Precision.EXACT,
)
def init_routing_v2(
    x: Array,
    expert_idx: Array,
    scale: Array | None,
    offset: Array | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: tuple[int, ...],
    row_idx_type: int,
    x_dtype: int | None,
) -> tuple[Array, Array, Array, Array]:
    expect_one_of("quant_mode", quant_mode, (_PLAIN, _STATIC, _DYNAMIC, *quant_modes.MODES))
    expect_one_of("drop_pad_mode", drop_pad_mode, (0,) if quant_mode > _DYNAMIC else (0, 1))
    expect_one_of("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1))
    expect_one_of("expert_tokens_num_type", expert_tokens_num_type, range(3))
    expect(len(active_expert_range) in (0, 2), "active_expert_range must be [start, end], or empty")
    active = range(*active_expert_range or (max(expert_num, 0),))
    if active_expert_range:
        expect(active and active.start >= 0, f"active_expert_range {active_expert_range} holds no expert")
        expect(expert_num <= 0 or active.stop <= expert_num, f"there are only {expert_num} experts")
    expect(active or not expert_tokens_num_flag, "counting tokens needs expert_num")
    capacity = expert_capacity if drop_pad_mode else None
    routing = _route(x, expert_idx, active, active_num, capacity)
    if quant_mode == quant_modes.INT4:
        kind = dtype_named("x_dtype", x_dtype, ("int4",))
    else:
        kind = factors.kind_of("x_dtype", x.dtype, x_dtype)
    if quant_mode > _DYNAMIC:
        expect_floats(x=x)
        rows, scales = quant_modes.quantised(take_rows(x, routing.tokens), quant_mode, scale)
    elif quant_mode == _PLAIN and scale is not None and kind in (floats.E5M2, floats.E4M3, floats.E2M1):
        rows, scales = (take_rows(each, routing.tokens) for each in (x, _mx_scales(x, kind, scale)))
    else:
        rows, scales = _expand(x, routing, quant_mode, scale, offset)
    counts = routing.counts
    if expert_tokens_num_type == 2:
        busy = jnp.nonzero(counts, size=max(expert_num, len(active)), fill_value=-1)[0]
        counts = take_rows(jnp.stack([jnp.arange(active.start, active.stop), counts], 1), busy)
    elif expert_tokens_num_type == 0 and not drop_pad_mode:
        counts = counts.cumsum()
    row_idx = routing.order if row_idx_type else routing.slots
    return _by_expert(rows, len(active), capacity), row_idx, counts, scales


@lowering(
    schema="""npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None,
    int active_num=1024, int expert_capacity=0, int expert_num=256, int drop_pad_mode=0,
    int expert_tokens_num_mode=0, bool expert_tokens_before_capacity_flag=False, int quant_mode=1)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    precision=Precision.EXACT,
)
def init_routing_quant(
    x: Array,
    expert_idx: Array,
    scale: Array | None,
    offset: Array | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_mode: int,
    expert_tokens_before_capacity_flag: bool,
    quant_mode: int,
) -> tuple[Array | None, ...]:
    expect_one_of("quant_mode", quant_mode, (_STATIC, _DYNAMIC))
    expect_one_of("drop_pad_mode", drop_pad_mode, (0, 1))
    expect_one_of("expert_tokens_num_mode", expert_tokens_num_mode, range(3))
    capacity = expert_capacity if drop_pad_mode else None
    routing = _route(x, expert_idx, range(expert_num), active_num, capacity)
    rows, scales = _expand(x, routing, quant_mode, scale, offset)
    counts = routing.counts.astype(jnp.int32)
    return (
        _by_expert(rows, expert_num, capacity),
        routing.slots,
        None if drop_pad_mode else (None, counts.cumsum(dtype=jnp.int32), counts)[expert_tokens_num_mode],
        counts if drop_pad_mode and expert_tokens_before_capacity_flag else None,
        scales if quant_mode == _DYNAMIC else None,
    )


@lowering(
    schema="npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"
)
def compute_expert_tokens(sorted_expert_for_source_row: Array, num_expert: int) -> Array:
    experts = sorted_expert_for_source_row
    expect(experts.ndim == 1 and num_expert > 0, "expected a vector of experts, and a positive num_expert")
    return jnp.searchsorted(experts, jnp.arange(num_expert), side="right").astype(experts.dtype)


@lowering(
    schema="""npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, Tensor? per_token_scales=None,
    int expert_token_num_type=1, int idx_type=0, int? tokens_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    precision=Precision.EXACT,
)
def re_routing(
    tokens: Array,
    expert_token_num_per_rank: Array,
    per_token_scales: Array | None,
    expert_token_num_type: int,
    idx_type: int,
    tokens_dtype: int | None,
) -> tuple[Array, ...]:
    """From tokens sorted by rank and then by expert, to the reverse."""
    expect_rank((2,), tokens=tokens, expert_token_num_per_rank=expert_token_num_per_rank)
    expect_one_of("expert_token_num_type", expert_token_num_type, (0, 1))
    expect_one_of("idx_type", idx_type, (0, 1))
    factors.kind_of("tokens_dtype", tokens.dtype, tokens_dtype)
    counts, total = expert_token_num_per_rank, len(tokens)
    expect(
        counts.size and counts.dtype.kind in "iu",
        f"the counts must be integers, but got {counts.dtype}{list(counts.shape)}",
    )
    expect(
        per_token_scales is None or per_token_scales.shape[:1] == (total,),
        f"per_token_scales must have an entry for each of {total} tokens",
    )
    counted = counts.sum()
    require(counted == total, RuntimeError, f"the counts add up to {{}}, not to {total} tokens", counted)
    order = stable_order(jnp.searchsorted(counts.cumsum(), jnp.arange(total), side="right") % counts.shape[1])
    scales = jnp.zeros(total, jnp.float32) if per_token_scales is None else take_rows(per_token_scales, order)
    by_expert = counts.sum(0) if expert_token_num_type else counts.sum(0).cumsum()
    index = inverse_order(order) if idx_type else order
    return take_rows(tokens, order), scales, index, by_expert.astype(counts.dtype)


@lowering(
    schema="""npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias,
    Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0,
    int? k=1) -> Tensor"""
)
def finalize_routing(
    expanded_permuted_rows: Array,
    skip1: Array | None,
    skip2: Array | None,
    bias: Array | None,
    scales: Array | None,
    expanded_src_to_dst_row: Array,
    export_for_source_row: Array | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Array:
    expect_one_of("drop_pad_mode", drop_pad_mode or 0, range(4))
    expect_rank((2, 3), expanded_permuted_rows=expanded_permuted_rows)
    expect_rank((2,), scales=scales)
    rows = lax.collapse(expanded_permuted_rows, 0, -1)
    slots, k = expanded_src_to_dst_row, (k or 1) if scales is None else scales.shape[1]
    _check_slots(slots, max(len(rows), slots.size))
    tokens = slots.size // k if scales is None else len(scales)
    expect(
        k >= 0 and slots.size == tokens * k,
        f"expanded_src_to_dst_row {slots.shape} must have {k} elements for each of {tokens} tokens",
    )
    expect_broadcast((tokens, rows.shape[1]), skip1=skip1, skip2=skip2)
    chosen = take_rows(
        rows, slots.reshape(tokens, k) if drop_pad_mode in (2, 3) else slots.reshape(k, tokens).T
    )
    if bias is not None:
        expect(export_for_source_row is not None, "bias needs export_for_source_row")
        assert export_for_source_row is not None
        expect_rank((2,), bias=bias)
        expect_broadcast((len(bias), rows.shape[1]), bias=bias)
        expect_broadcast((tokens, k), export_for_source_row=export_for_source_row)
        chosen += take_rows(bias, in_bounds(export_for_source_row, len(bias), 0))
    merged = (chosen if scales is None else chosen * scales[..., None]).sum(1)
    return sum((skip for skip in (skip1, skip2) if skip is not None), merged)
