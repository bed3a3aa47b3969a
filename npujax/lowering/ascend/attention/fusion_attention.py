"""Attention for training: `npu_fusion_attention`, its explicit gradient, and the masks of its dropout.

The public forward ops return a seed, so `ops.fusion_attention` builds them on the one here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.lowering import checks, splitmix
from npujax.lowering.ascend.attention import attending
from npujax.lowering.ascend.attention.attending import Attended, Edit, Grid, Tokens, from_layout, to_layout
from npujax.lowering.by_name import expect, expect_one_of, unsupported
from npujax.lowering.registry import Dtypes, Typed, lowering
from npujax.precision import Precision, is_float

LANES = 8
"""Ascend stores each softmax statistic this many times."""
_ALIBI_ROWS = 1024
_OPTIONS: dict[str, Any] = {
    "precision": Precision.MATMUL,
    "keep": ("pse", "sink", "softmax_max", "softmax_sum"),
    "runtime": ("seed", "offset", "prefix", "actual_seq_qlen", "actual_seq_kvlen"),
}


def _is_kept(key: Array, index: Array, p: float) -> Array:
    return (splitmix.bits_at(key, index) >> 40).astype(jnp.int32) >= round(p * 2**24)


@lowering(
    schema="npujax::dropout_bits(Tensor seed, Tensor offset, SymInt count, float p) -> Tensor",
    precision=Precision.EXACT,
)
def dropout_bits(seed: Array, offset: Array, count: int, p: float) -> Array:
    """One bit for each element, lowest first and set if it is kept, padded to a multiple of 128."""
    expect(0 <= p <= 1, f"the probability must be between 0 and 1, but got {p}")
    index = jnp.arange((count + 127) // 128 * 128)
    kept = _is_kept(splitmix.key_at(seed, offset), index, p)
    return jnp.packbits(kept & (index < count), bitorder="little")


def _flat_index(grid: Grid, heads: int, queries: Tokens, keys: Tokens) -> Array:
    """A score's place when each sequence's [head, query, key] follows the last one's."""
    sizes = queries.lengths.astype(jnp.int64) * keys.lengths * heads
    within = (grid.head.astype(jnp.int64) * grid.query_length + grid.i) * grid.key_length + grid.j
    return (sizes.cumsum() - sizes)[grid.sequence] + within


def _score_count(heads: int, queries: Tokens, keys: Tokens) -> Array:
    return (queries.lengths.astype(jnp.int64) * keys.lengths).sum() * heads


def _dropout(keep: float, source: Array, is_mask: bool, *sizes: Any) -> Edit:
    """`source` is a random key, or a mask that `dropout_bits` has made."""
    if is_mask:
        expect(source.dtype == np.uint8, f"dropout_mask must be uint8, but is {source.dtype}")
        checks.require(_score_count(*sizes) <= 8 * source.size, RuntimeError, "dropout_mask has too few bits")

    def edit(weights: Array, grid: Grid) -> Array:
        index = _flat_index(grid, *sizes)
        if is_mask:
            kept = source.reshape(-1).at[index >> 3].get(mode="clip") >> (index & 7) & 1
        else:
            kept = _is_kept(source, index, 1 - keep)
        return jnp.where(kept, weights * (1 / keep), 0)

    return edit


def _position_bias(pse: Array, heads: int, queries: Tokens, keys: Tokens, is_packed: bool) -> Edit:
    if is_packed and pse.ndim == 1:
        expect(pse.size, "a flat pse cannot be empty")
        sizes = heads, queries, keys
        count = _score_count(*sizes)
        checks.require(count == pse.size, RuntimeError, "a flat pse must have one value per score")
        return lambda scores, grid: scores + pse.at[_flat_index(grid, *sizes)].get(mode="clip")
    expect(pse.ndim == 4, f"pse must have 4 dimensions, but has size {pse.shape}")
    if pse.shape[2] == _ALIBI_ROWS and (is_packed or queries.position.shape[1] > _ALIBI_ROWS):
        # The last rows of a causal ALiBi table. It depends only on the distance, so the very last has it all.
        last = pse[:, :, -1:, ::-1]
        attending.check_table("pse", last, heads, queries, keys, is_packed=is_packed)
        return lambda scores, grid: scores + grid._replace(j=jnp.maximum(grid.distance, 0)).pick(last)
    attending.check_table("pse", pse, heads, queries, keys, is_packed=is_packed)
    return attending.adding(pse)


def _prefix_mask(mask: Array, prefix: Array | None, queries: Tokens) -> Edit:
    """The compressed mask is a triangle above a block whose right half is hidden."""
    expect(mask.shape[-2:] == (3072, 2048), f"sparse_mode 6 takes a (3072, 2048) mask, but got {mask.shape}")
    attending.check_triangle("the top of atten_mask", mask[..., :2048, :])
    is_right = (mask[..., 2048:, :] != 0) == (jnp.arange(2048) >= 1024)
    checks.require(is_right, RuntimeError, "the last 1024 rows of atten_mask must hide their right half")
    has_lengths = prefix is not None and prefix.shape == queries.lengths.shape
    expect(has_lengths, "sparse_mode 6 needs a prefix, with a length for each sequence")
    assert prefix is not None
    return attending.hiding(lambda grid: (grid.distance < 0) & (grid.j >= prefix[grid.sequence]))


def head_major_order(tokens: Tokens, heads: int) -> Array:
    """Where each [token, head] lies when a packed sequence's statistics are stored as [head, token]."""
    token, head = jnp.arange(tokens.position.shape[1])[:, None], jnp.arange(heads)
    position, length = tokens.position.T, tokens.lengths[tokens.sequence].T
    head_major = (token - position) * heads + head * length + position
    return jnp.where(tokens.is_real.T, head_major, token * heads + head)


def store_statistic(x: Array, is_packed: bool, order: Array | None) -> Array:
    if is_packed:
        x = to_layout(x, "TND")
        x = x if order is None else jnp.zeros(x.size, x.dtype).at[order].set(x[..., 0]).reshape(x.shape)
    return jnp.broadcast_to(x, (*x.shape[:-1], LANES))


def load_statistic(x: Array, shape: Sequence[int], is_packed: bool, order: Array | None) -> Array:
    """`shape` is the queries' [batch, head, token]."""
    stored = (shape[2], shape[1], LANES) if is_packed else (*shape, LANES)
    expect(x.shape == stored, f"softmax statistics must have size {stored}, but got {x.shape}")
    x = x[..., :1] if order is None else x[..., 0].reshape(-1)[order][..., None]
    return from_layout("a statistic", x, "TND", None) if is_packed else x


def _attention(
    query: Array,
    key: Array,
    value: Array,
    head_num: int,
    input_layout: str,
    pse: Array | None,
    atten_mask: Array | None,
    sink: Array | None,
    scale: float,
    keep_prob: float,
    seed: Array | None,
    offset: Array | None,
    pre_tokens: int,
    next_tokens: int,
    sparse_mode: int,
    prefix: Array | None,
    actual_seq_qlen: Array | None,
    actual_seq_kvlen: Array | None,
    softmax_layout: str,
    dtypes: Dtypes,
    query_rope: Array | None = None,
    key_rope: Array | None = None,
    pse_type: int = 1,
    dropout_mask: Array | None = None,
    statistics: Sequence[Array] = (),
) -> tuple[Attended, list[Array], Array | None]:
    """The result, the `statistics` as it has them, and the order in which they are stored."""
    layout, is_packed = input_layout.upper(), input_layout.upper() == "TND"
    expect_one_of("input_layout", layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
    expect_one_of("softmax_layout", softmax_layout, ("", "TND") if is_packed else ("",))
    expect_one_of("sparse_mode", sparse_mode, (0, 1, 2, 3, 4, 6, 7, 8) if is_packed else range(7))
    expect(head_num > 0, f"head_num must be positive, but got {head_num}")
    expect(0 < keep_prob <= 1, f"keep_prob must be in (0, 1], but got {keep_prob}")
    expect((query_rope is None) == (key_rope is None), "query_rope and key_rope go together")
    kinds = [dtypes[name] for name in ("query", "key", "value")]
    expect(
        len(set(kinds)) == 1 and is_float(kinds[0]),
        f"query, key and value must have one floating dtype, not {', '.join(map(str, kinds))}",
    )
    if pse_type not in (0, 1):
        unsupported(f"pse_type={pse_type}")

    q = from_layout("query", query, layout, head_num)
    groups = key.shape[-1] // q.shape[3] if layout.endswith("H") and key.ndim and q.shape[3] else None
    k, v = from_layout("key", key, layout, groups), from_layout("value", value, layout, groups)
    if query_rope is not None and key_rope is not None:
        q = attending.with_rotary("query", q, from_layout("query_rope", query_rope, layout, head_num))
        k = attending.with_rotary("key", k, from_layout("key_rope", key_rope, layout, groups))
    if is_packed:
        queries = attending.packed("actual_seq_qlen", q.shape[2], actual_seq_qlen)
        keys = attending.packed("actual_seq_kvlen", k.shape[2], actual_seq_kvlen)
    elif all(ends is not None and ends.size for ends in (actual_seq_qlen, actual_seq_kvlen)):
        unsupported(f"actual_seq_qlen and actual_seq_kvlen in {layout}")
    else:
        queries, keys = attending.padded("query", q), attending.padded("key", k)

    def check(mask: Array) -> None:
        ranks = (2,) if is_packed else (2, 4)
        expect(mask.ndim in ranks, f"atten_mask of size {mask.shape} does not suit {layout}")
        attending.check_table("atten_mask", mask, head_num, queries, keys, is_packed=is_packed)

    edits = [attending.scaling(scale)]
    if pse is not None:
        edits.insert(0 if pse_type else 1, _position_bias(pse, head_num, queries, keys, is_packed))
    if atten_mask is not None and sparse_mode == 6:
        edits.append(_prefix_mask(atten_mask, prefix, queries))
    elif atten_mask is not None:  # In mode 5 the mask itself shows the prefix.
        mode = 1 if sparse_mode == 5 else sparse_mode
        cut = queries.sequence.max(where=queries.is_real, initial=0) if mode == 7 else 0
        edits.append(attending.sparse_mask(atten_mask, mode, pre_tokens, next_tokens, check, cut))
    dropout = None
    if keep_prob < 1 and dropout_mask is not None:
        dropout = _dropout(keep_prob, dropout_mask, True, head_num, queries, keys)
    elif keep_prob < 1:
        expect(seed is not None and offset is not None, "dropout needs the forward op's seed and offset")
        assert seed is not None and offset is not None
        expect(seed.size == offset.size == 1, "seed and offset must each be one number")
        random_key = splitmix.key_at(seed.reshape(()), offset.reshape(()))
        dropout = _dropout(keep_prob, random_key, False, head_num, queries, keys)
    order = head_major_order(queries, head_num) if is_packed and not softmax_layout else None
    given = [load_statistic(x, q.shape[:3], is_packed, order) for x in statistics]
    result = attending.attend(q, k, v, queries, keys, edits, sink=sink, weigh=dropout, statistics=given)
    return result, given, order


@lowering(
    schema="""npujax::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *,
    Tensor? pse, Tensor? padding_mask, Tensor? atten_mask, float scale, float keep_prob, int pre_tokens,
    int next_tokens, Tensor? prefix, Tensor? actual_seq_qlen, Tensor? actual_seq_kvlen, int sparse_mode,
    str softmax_layout, Tensor? sink, Tensor? seed, Tensor? offset, Tensor? dropout_mask=None,
    Tensor? query_rope=None, Tensor? key_rope=None, int pse_type=1, int[]? q_start_idx=None,
    int[]? kv_start_idx=None) -> (Tensor, Tensor, Tensor)""",
    grad=(0,),
    wide=(1, 2),
    forwards=_attention,
    **_OPTIONS,
)
def fusion_attention(input_layout: str, **arguments: Any) -> tuple[Array, ...]:
    (output, *statistics), _, order = _attention(input_layout=input_layout, **arguments)
    layout = input_layout.upper()
    return to_layout(output, layout), *(store_statistic(x, layout == "TND", order) for x in statistics)


def _grad_schema(version: str, window: str, seeds: str, lengths: str) -> str:
    """Version 2 adds the rotary parts of query and key, their gradients, and more kinds of `pse`."""
    rope = pse = more = ""
    if version == "_v2":
        rope, more = "Tensor? query_rope=None, Tensor? key_rope=None,", ", Tensor, Tensor"
        pse = "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None,"
    return f"""npu_fusion_attention_grad{version}(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
        str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
        Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
        {rope} float scale_value=1., float keep_prob=1., int pre_{window}=2147483647, int next_{window}=2147483647,
        int inner_precise=0, {seeds}, SymInt[]? prefix=None, {lengths}? actual_seq_qlen=None,
        {lengths}? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
        {pse} str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor{more})"""


_SEEDS = "int seed=0, int offset=0, int numels=0"
_TENSOR_SEEDS = "Tensor? seed=None, Tensor? offset=None"
_DIFFERENTIABLE = ("query", "key", "value", "pse", "query_rope", "key_rope", "sink")
_GRAD_OPTIONS: dict[str, Any] = {
    **_OPTIONS,
    "forwards": _attention,
    "ignores": {
        "inner_precise": "0 and 1 are reserved, and 2 handles fully masked rows, which is always done here",
        "numels": "sizes a buffer for the dropout's bits, which follow from the seed and offset",
        **dict.fromkeys(("gen_mask_parallel", "sync"), "schedules the drawing of the dropout's bits"),
    },
    "renames": {"scale_value": "scale", "pre_tockens": "pre_tokens", "next_tockens": "next_tokens"},
}


@lowering(schema=_grad_schema("", "tockens", _SEEDS, "SymInt[]"), **_GRAD_OPTIONS)
@lowering(schema=_grad_schema("_v2", "tokens", _SEEDS, "SymInt[]"), **_GRAD_OPTIONS)
@lowering(schema=_grad_schema("_v3", "tockens", _TENSOR_SEEDS, "Tensor"), **_GRAD_OPTIONS)
def fusion_attention_grad(
    dy: Array,
    softmax_max: Array | None,
    softmax_sum: Array | None,
    attention_in: Array | None,
    **arguments: Any,
) -> list[Typed | None]:
    """The softmax is taken as the statistics give it, so that ring attention can pass its keys in pieces."""
    expect(
        all(x is not None for x in (softmax_max, softmax_sum, attention_in)),
        "softmax_max, softmax_sum and attention_in are required",
    )
    assert attention_in is not None
    layout, heads, dtypes = arguments["input_layout"].upper(), arguments["head_num"], arguments["dtypes"]
    names = [name for name in _DIFFERENTIABLE if name in arguments]

    for name in names:
        expect(arguments[name] is None or is_float(dtypes[name]), f"{name} must be floating point")
    expect(all(dtype.kind != "c" for dtype in dtypes.values()), "attention takes no complex numbers")

    def objective(primals: dict[str, Array]) -> Array:
        given: Any = (softmax_max, softmax_sum)
        result, (_, total), _ = _attention(**{**arguments, **primals}, statistics=given)
        cotangent, merged = (from_layout("dy", x, layout, heads) for x in (dy, attention_in))
        wanted = to_layout(result.output, layout).shape
        expect(dy.shape == attention_in.shape == wanted, f"dy and attention_in must have size {wanted}")
        share = result.total / jnp.where(total == 0, 1, total)
        return (cotangent * (result.output - share * merged)).sum()

    found = jax.grad(objective)({name: arguments[name] for name in names if arguments[name] is not None})
    absent = {"sink": Typed(jnp.zeros(0), np.float32)}
    return [Typed(found[name], dtypes[name]) if name in found else absent.get(name) for name in names]
