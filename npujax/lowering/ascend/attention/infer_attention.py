"""Attention for inference. The prompt, incremental and fused ops are one function under several schemas."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npujax.lowering import checks
from npujax.lowering.ascend.attention import attending, paging
from npujax.lowering.ascend.attention.attending import Edit, Grid, Tokens, from_layout, to_layout
from npujax.lowering.ascend.quantisation.floats import FLOAT8
from npujax.lowering.ascend.quantisation.integers import (
    dtype_named,
    narrowed,
    saturated,
    scale_of,
    unpack_int4,
)
from npujax.lowering.by_name import expect, expect_one_of, unsupported
from npujax.lowering.registry import Dtypes, Typed, lowering
from npujax.precision import Precision, is_float

LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
_UNLIMITED = 2147483647
_TREE = 9


def _by_token(cache: Array, heads: int, block_size: int) -> Array:
    """A paged cache as [block, token, head, feature]."""
    expect(3 <= cache.ndim <= 5, f"a paged cache has 3 to 5 dimensions, but got size {cache.shape}")
    if cache.ndim == 5:  # [block, head, piece, token, width]
        cache = jnp.moveaxis(cache, 3, 1)
    elif cache.ndim == 4 and cache.shape[1:3] == (heads, block_size):
        cache = cache.swapaxes(1, 2)
    held = cache.shape[1]
    expect(held == block_size, f"block_size is {block_size}, but the cache's blocks hold {held} tokens")
    return paging.by_head(cache, heads)


def _unpacked(x: Array) -> Array:
    """An int32 holds eight features in int4."""
    return unpack_int4(x) if x.dtype == np.int32 else x


def _dequantised(x: Array, scale: Array | None, offset: Array | None, mode: int) -> Array:
    """The modes give a scale to each channel (or to all), token, head, or head and token."""
    expect(
        (scale is None) == is_float(x.dtype), "keys and values take a scale if and only if they are integers"
    )
    if scale is None:
        return x
    expect_one_of("the mode of dequantisation", mode, range(4))
    batch, heads, length, width = x.shape
    shape = [(1, heads, 1, width), (batch, 1, -1, 1), (1, heads, 1, 1), (batch, heads, -1, 1)][mode]

    def spread(factor: Array) -> Array:
        factor = factor.astype(jnp.float32)
        if factor.size == 1:
            return factor.reshape(())
        each = abs(math.prod(shape))
        fits = factor.size >= each * length and factor.size % each == 0 if mode % 2 else factor.size == each
        wanted = tuple(length if n < 0 else n for n in shape)
        expect(fits, f"scales and offsets of mode {mode} must fill {wanted}, but got size {factor.shape}")
        return factor.reshape(shape)[:, :, :length]

    return (x if offset is None else x + spread(offset)) * spread(scale)


def _number(name: str, scale: Array | None) -> Array:
    expect(scale is not None and scale.size == 1, f"a query in int8 needs {name}, of one element")
    assert scale is not None
    return scale_of(scale).reshape(())


def _in_int8(scale: Array) -> Edit:
    return lambda powers, grid: saturated(powers * scale, "int8")


def _quantised(x: Array, scale: Array, offset: Array | None, out_dtype: int | None) -> Array:
    def spread(factor: Array) -> Array:
        count = x.shape[1] * x.shape[3]
        expect(
            factor.size in (1, count), f"the result takes 1 or {count} scales and offsets, not {factor.size}"
        )
        return factor.reshape(() if factor.size == 1 else (x.shape[1], 1, x.shape[3]))

    kind = dtype_named("out_dtype", out_dtype, ("int8", *FLOAT8))
    return narrowed(x * spread(scale) + (0 if offset is None else spread(offset)), kind)


def _right_aligned(name: str, tokens: Tokens, padding: Array, may_overrun: bool) -> tuple[Tokens, Array]:
    """With each sequence ending `padding` tokens before the end of its row, and where each then starts."""
    batch, size = tokens.position.shape
    fits = padding.dtype.kind == "i" and padding.size in (1, batch)
    expect(fits, f"{name} must be an integer, or one for each of {batch} sequences")
    starts = (size - jnp.clip(padding.ravel(), 0, size + 1) - tokens.lengths).astype(jnp.int32)
    if not may_overrun:
        checks.require(starts >= 0, RuntimeError, f"a sequence and its {name} exceed {size} tokens")
    position = tokens.position - starts[:, None]
    lengths = jnp.where(starts < 0, 0, tokens.lengths)
    return Tokens(tokens.sequence, jnp.where(position < 0, size, position), lengths), starts


def _with_padding(edit: Edit, query_starts: Array, key_starts: Array) -> Edit:
    """For a table that has rows and columns for the padding too."""

    def shifted(scores: Array, grid: Grid) -> Array:
        i, j = grid.i + query_starts[grid.sequence], grid.j + key_starts[grid.sequence]
        return edit(scores, grid._replace(i=i, j=j))

    return shifted


def _after_prefix(keys: Tokens, size: int, length: Array | None) -> Tokens:
    """With a shared prefix in front of each sequence, of whose `size` tokens `length` are real."""
    expect(length is None or length.size <= 1, "actual_shared_prefix_len must be one number")
    real = jnp.int32(size) if length is None or not length.size else length.reshape(()).astype(jnp.int32)
    checks.require((real >= 0) & (real <= size), RuntimeError, f"the shared prefix has only {size} tokens")
    batch, position = keys.position.shape[0], jnp.arange(size, dtype=jnp.int32)
    position = jnp.broadcast_to(jnp.where(position < real, position, _UNLIMITED), (batch, size))
    position = jnp.concatenate([position, keys.position + real], 1)
    return Tokens(lax.broadcasted_iota(jnp.int32, position.shape, 0), position, keys.lengths + real)


def infer_attention(
    query: Array,
    key: Array,
    value: Array,
    input_layout: str,
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    pse_shift: Array | None,
    atten_mask: Array | None,
    actual_seq_lengths_kv: Array | None,
    quant_scale2: Array | None,
    quant_offset2: Array | None,
    dtypes: Dtypes,
    actual_seq_lengths: Array | None = None,
    sparse_mode: int = 0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    block_table: Array | None = None,
    block_size: int = 0,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    learnable_sink: Array | None = None,
    key_shared_prefix: Array | None = None,
    value_shared_prefix: Array | None = None,
    actual_shared_prefix_len: Array | None = None,
    antiquant_scale: Array | None = None,
    antiquant_offset: Array | None = None,
    antiquant_mode: int = 0,
    key_antiquant_scale: Array | None = None,
    key_antiquant_offset: Array | None = None,
    key_antiquant_mode: int = 0,
    value_antiquant_scale: Array | None = None,
    value_antiquant_offset: Array | None = None,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    inner_precise: int = 1,
    query_padding_size: Array | None = None,
    kv_padding_size: Array | None = None,
    dequant_scale1: Array | None = None,
    quant_scale1: Array | None = None,
    dequant_scale2: Array | None = None,
    out_dtype: int | None = None,
) -> tuple[Array | Typed, Array]:
    expect_one_of("input_layout", input_layout, LAYOUTS)
    expect_one_of("sparse_mode", sparse_mode, range(10))
    expect_one_of("inner_precise", inner_precise, range(4))
    expect(num_heads > 0 and num_key_value_heads >= 0, "the numbers of heads must be positive")
    expect((query_rope is None) == (key_rope is None), "query_rope and key_rope go together")
    has_prefix = key_shared_prefix is not None
    expect(has_prefix == (value_shared_prefix is not None), "the two shared prefixes go together")
    is_int8 = query.dtype == key.dtype == np.int8 and query_rope is None
    if not (is_int8 or is_float(query.dtype)):
        unsupported(f"a query in {query.dtype}, other than int8 with int8 keys and no query_rope")
    expect(
        is_int8 or all(x is None for x in (dequant_scale1, quant_scale1, dequant_scale2)),
        "the scales of the two products are for a query in int8",
    )
    expect(
        dtypes["key"] == dtypes["value"]
        and (dtypes["key"] == dtypes["query"] or not is_float(dtypes["key"])),
        "query, key and value must have one dtype, unless the last two are quantised",
    )
    layout, groups = input_layout.partition("_")[0], num_key_value_heads or num_heads
    is_packed, is_paged = "T" in layout, block_table is not None
    expect(not (has_prefix and (is_packed or is_paged)), "a shared prefix needs padded, unpaged keys")

    def cached(name: str, x: Array, prefix: Array | None = None) -> Array:
        x = _unpacked(x)
        if block_table is not None:
            expect(actual_seq_lengths_kv is not None, "a paged cache needs the lengths of its sequences")
            blocks = _by_token(x, groups, block_size)
            return paging.sequences(blocks, block_table, jnp.asarray(actual_seq_lengths_kv))
        x = from_layout(name, x, layout, groups)
        if prefix is None:
            return x
        prefix = from_layout(f"{name}_shared_prefix", _unpacked(prefix), layout, groups)
        fits = (prefix.shape[0], prefix.shape[3]) == (1, x.shape[3])
        expect(fits, f"{name}_shared_prefix must be one sequence, with the head size of {name}")
        return jnp.concatenate([prefix.repeat(x.shape[0], 0), x], 2)

    def dequantised(x: Array, scale: Array | None, offset: Array | None, mode: int) -> Array:
        """Modes 4 and 5 are 1 and 3, with the numbers in pages like the cache's."""
        if mode not in (4, 5):
            return _dequantised(x, scale, offset, mode)
        expect(is_paged, f"dequantisation mode {mode} needs a block_table")
        wanted = (len(key), *(groups,) * (mode == 5), block_size)
        fits = all(each is None or each.shape == wanted for each in (scale, offset))
        expect(fits, f"scales and offsets of mode {mode} must have size {wanted}")

        def by_sequence(pages: Array | None) -> Array | None:
            if pages is None or block_table is None:
                return None
            by_token = pages.reshape(len(key), -1, block_size, 1).swapaxes(1, 2)
            return paging.sequences(by_token, block_table, jnp.asarray(actual_seq_lengths_kv))

        return _dequantised(x, by_sequence(scale), by_sequence(offset), 1 if mode == 4 else 3)

    if antiquant_scale is not None and key_antiquant_scale is None:
        are_pairs = all(x is None or x.shape[:1] == (2,) for x in (antiquant_scale, antiquant_offset))
        expect(are_pairs, "antiquant_scale and antiquant_offset hold the keys' numbers and then the values'")
        key_antiquant_scale, value_antiquant_scale = antiquant_scale
        offsets = (None, None) if antiquant_offset is None else antiquant_offset
        key_antiquant_offset, value_antiquant_offset = offsets
        key_antiquant_mode = value_antiquant_mode = antiquant_mode
    q = from_layout("query", query, layout, num_heads)
    k, v = cached("key", key, key_shared_prefix), cached("value", value, value_shared_prefix)
    weigh: Edit | None = None
    if is_int8:
        expect(
            key_antiquant_scale is value_antiquant_scale is None, "a query in int8 takes no antiquant scales"
        )
        q, v = q * _number("dequant_scale1", dequant_scale1), v * _number("dequant_scale2", dequant_scale2)
        weigh = _in_int8(_number("quant_scale1", quant_scale1))
    else:
        k = dequantised(k, key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
        v = dequantised(v, value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if query_rope is not None and key_rope is not None:
        q = attending.with_rotary("query", q, from_layout("query_rope", query_rope, layout, num_heads))
        k = attending.with_rotary("key", k, cached("key_rope", key_rope))

    decoding = not is_packed and q.shape[2] == 1
    if atten_mask is None and not (decoding and query_rope is None):
        expect(not sparse_mode, f"sparse_mode {sparse_mode} needs an atten_mask")
    if is_packed:
        queries = attending.packed("the list of query lengths", q.shape[2], actual_seq_lengths)
    else:
        queries = attending.padded("the list of query lengths", q, None if decoding else actual_seq_lengths)
    if is_packed and not is_paged:
        keys = attending.packed("the list of key lengths", k.shape[2], actual_seq_lengths_kv)
    elif key_shared_prefix is not None:
        size = key_shared_prefix.shape[layout.index("S")]
        keys = attending.padded("the list of key lengths", k[:, :, size:], actual_seq_lengths_kv)
        keys = _after_prefix(keys, size, actual_shared_prefix_len)
    else:
        keys = attending.padded("the list of key lengths", k, actual_seq_lengths_kv)
    if is_packed and is_paged:
        k, v, keys = attending.end_to_end(k), attending.end_to_end(v), keys.flattened()

    # Without its lengths, or with one query, a padding size has no effect.
    query_starts = key_starts = jnp.zeros_like(queries.lengths)
    moves_queries = query_padding_size is not None and actual_seq_lengths is not None and not decoding
    moves_keys = kv_padding_size is not None and actual_seq_lengths_kv is not None
    if moves_queries or moves_keys:
        expect(not (is_packed or is_paged or has_prefix), "left padding needs plain, padded keys")
        pre_tokens, next_tokens = (pre_tokens, next_tokens) if sparse_mode else (_UNLIMITED, _UNLIMITED)
    if moves_queries and query_padding_size is not None:
        queries, query_starts = _right_aligned("query_padding_size", queries, query_padding_size, False)
    if moves_keys and kv_padding_size is not None:
        keys, key_starts = _right_aligned("kv_padding_size", keys, kv_padding_size, decoding)

    def placed(edit: Edit) -> Edit:
        return _with_padding(edit, query_starts, key_starts) if moves_queries or moves_keys else edit

    def check(table: Array, name: str = "atten_mask") -> None:
        ragged = is_packed or is_paged or has_prefix
        attending.check_table(name, table, num_heads, queries, keys, is_packed=ragged)

    edits = [attending.scaling(scale)]
    if inner_precise & 1 and not decoding and pse_shift is None and dtypes["query"] == np.float16:
        edits.insert(0, attending.rounding_to_half)
    if pse_shift is not None:
        check(pse_shift, "pse_shift")
        edits.append(placed(attending.adding(pse_shift)))
    if atten_mask is not None and sparse_mode == _TREE:
        expect(not (moves_queries or moves_keys), "a tree mask cannot go with left padding")
        edits.append(attending.tree_mask(atten_mask, queries, is_packed))
    elif atten_mask is not None:
        if decoding and atten_mask.shape[-2:] != attending.COMPRESSED:
            atten_mask, sparse_mode = atten_mask[:, None] if atten_mask.ndim == 2 else atten_mask, 1
        atten_mask = atten_mask[:, None] if atten_mask.ndim == 3 else atten_mask
        if sparse_mode > 4:
            unsupported(f"sparse_mode={sparse_mode}")
        hiding = attending.sparse_mask(atten_mask, sparse_mode, pre_tokens, next_tokens, check)
        edits.append(placed(hiding) if sparse_mode < 2 else hiding)
    result = attending.attend(q, k, v, queries, keys, edits, sink=learnable_sink, weigh=weigh)
    lse_layout = "TND" if is_packed else "BNSD"
    lse = to_layout(result.log_sum_exp, lse_layout) if softmax_lse_flag else jnp.zeros(0, jnp.float32)
    layout = input_layout.rpartition("_")[2]
    if quant_scale2 is not None:
        return to_layout(_quantised(result.output, quant_scale2, quant_offset2, out_dtype), layout), lse
    dtype = dtype_named("out_dtype", out_dtype, ("float16" if is_int8 else dtypes["query"].name,))
    return Typed(to_layout(result.output, layout), jnp.dtype(dtype)), lse


def _tensors(names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


_QKV = "Tensor query, Tensor key, Tensor value, *"
_WINDOW = f"int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED}"
_INT8 = "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2"
_DTYPES = """query key value query_rope key_rope key_shared_prefix value_shared_prefix dequant_scale_query
    dequant_scale_key dequant_scale_value dequant_scale_key_rope out"""

PARAMETERS = {
    "npu_fused_infer_attention_score": f"""{_QKV}, {_tensors("pse_shift atten_mask")},
        SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, {_tensors(_INT8)},
        {_tensors("antiquant_scale antiquant_offset key_antiquant_scale key_antiquant_offset")},
        {_tensors("value_antiquant_scale value_antiquant_offset block_table query_padding_size")},
        {_tensors("kv_padding_size key_shared_prefix value_shared_prefix")},
        SymInt[]? actual_shared_prefix_len=None, {_tensors("query_rope key_rope key_rope_antiquant_scale")},
        int num_heads=1, float scale=1.0, {_WINDOW}, str input_layout="BSH", int num_key_value_heads=0,
        int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0,
        int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False""",
    "npu_fused_infer_attention_score_v2": f"""{_QKV}, {_tensors("query_rope key_rope pse_shift atten_mask")},
        SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None,
        {_tensors("block_table dequant_scale_query dequant_scale_key dequant_offset_key")},
        {_tensors("dequant_scale_value dequant_offset_value dequant_scale_key_rope quant_scale_out")},
        {_tensors("quant_offset_out quant_scale_p learnable_sink")}, int num_query_heads=1,
        int num_key_value_heads=0, float softmax_scale=1.0, {_WINDOW}, str input_layout="BSH",
        int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,
        int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False,
        {", ".join(f"int? {name}_dtype=None" for name in _DTYPES.split())}""",
}
V2_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
    **{f"quant_{part}_out": f"quant_{part}2" for part in ("scale", "offset")},
    **{f"{x}_quant_mode": f"{x}_antiquant_mode" for x in ("key", "value")},
    **{f"dequant_scale_{x}": f"{x}_antiquant_scale" for x in ("key", "value")},
    **{f"dequant_offset_{x}": f"{x}_antiquant_offset" for x in ("key", "value")},
}
_RESERVED = {"padding_mask": "it is reserved, and never reaches the kernel"}
_LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")
_OPTIONS: dict[str, Any] = {
    "precision": Precision.MATMUL,
    "keep": (
        *("key", "value", "key_rope", "pse_shift", "learnable_sink", "quant_scale2", "quant_offset2"),
        *(f"{x}antiquant_{part}" for x in ("", "key_", "value_") for part in ("scale", "offset")),
        *(name for name in V2_NAMES if "quant" in name),
    ),
    "runtime": (*_LENGTHS, "actual_shared_prefix_len"),
}

for _name, _parameters in PARAMETERS.items():
    _out = f"{_name}.out({_parameters}, Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!))"
    _schema = f"{_name}({_parameters}) -> (Tensor, Tensor)"
    lowering(schema=_schema, wide=(1,), renames=V2_NAMES, forms=(_out,), **_OPTIONS)(infer_attention)


@lowering(
    schema=f"""npu_prompt_flash_attention({_QKV}, {_tensors("padding_mask atten_mask pse_shift")},
    SymInt[]? actual_seq_lengths=None, {_tensors(_INT8.replace("dequant", "deq"))}, int num_heads=1,
    float scale_value=1.0, int pre_tokens={_UNLIMITED}, int next_tokens=0, str input_layout="BSH",
    int num_key_value_heads=0, SymInt[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor""",
    forwards=infer_attention,
    renames={"scale_value": "scale", "deq_scale1": "dequant_scale1", "deq_scale2": "dequant_scale2"},
    ignores=_RESERVED,
    **_OPTIONS,
)
def prompt_attention(sparse_mode: int, **arguments: Any) -> Array | Typed:
    """Modes 10 to 14 are 0 to 4 in high precision."""
    if 10 <= sparse_mode <= 14:
        return infer_attention(sparse_mode=sparse_mode - 10, inner_precise=0, **arguments)[0]
    return infer_attention(sparse_mode=sparse_mode, **arguments)[0]


@lowering(
    schema=f"""npu_incre_flash_attention({_QKV}, {_tensors("padding_mask atten_mask pse_shift")},
    SymInt[]? actual_seq_lengths=None, {_tensors(f"antiquant_scale antiquant_offset block_table {_INT8}")},
    Tensor? kv_padding_size=None, int num_heads=1, float scale_value=1.0, str input_layout="BSH",
    int num_key_value_heads=0, int block_size=0, int inner_precise=1) -> Tensor""",
    forwards=infer_attention,
    renames={"scale_value": "scale", "actual_seq_lengths": "actual_seq_lengths_kv"},
    ignores=_RESERVED,
    **_OPTIONS,
)
def incremental_attention(**arguments: Any) -> Array | Typed:
    return infer_attention(**arguments)[0]
