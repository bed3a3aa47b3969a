"""The fused, prompt and incremental attention ops. They share their kernels, and so most of their limits."""

from __future__ import annotations

import functools
from math import inf
from typing import Any

from torch import Tensor

from npujax.backend import schema
from npujax.backend.private import OpOverload
from npujax.checks.card import BF16, F16, F32, HALVES, I8, I32, Card, Shape
from npujax.checks.limits.ascend.attention.sizes import PAD_HEADS, sizes
from npujax.checks.limits.ascend.reports import sglang, vllm_ascend
from npujax.checks.rules import doubts, host_code, manual, misleads, refuses
from npujax.config.chips import A2_AND_A3
from npujax.lowering import registry

FUSED, FUSED_V2 = "npu::npu_fused_infer_attention_score", "npu::npu_fused_infer_attention_score_v2"
PROMPT, INCREMENTAL = "npu::npu_prompt_flash_attention", "npu::npu_incre_flash_attention"

_PLAIN = ("BSH", "BSND", "BNSD")
_LATENT_LAYOUTS = {
    512: (*_PLAIN, "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND", "TND_NTD"),
    128: (*_PLAIN, "BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "TND", "NTD", "NTD_TND"),
}
"""By the head size without its rotary part."""
_PACKED_WIDTHS = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256))
"""Of keys and values. The manual lacks the last, which vllm-ascend runs."""
_SCALES = ("antiquant_scale", "key_antiquant_scale", "value_antiquant_scale")
_UNLIMITED = 2147483647
_WIDE_HEADS = "call npu_fusion_attention, which takes up to 768"


@functools.cache
def _spellings(op: OpOverload) -> dict[str, str]:
    """The op's name for each parameter of the lowering that all four share."""
    renames = registry.LOWERINGS[f"npu::{op._opname}.default"].renames
    return {renames.get(name, name): name for name in schema.names(op)}


class Call:
    """A call to any of the four ops, under the first version's names. What an op lacks is None."""

    def __init__(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        self.arguments, self.names = arguments, _spellings(op)
        self.query: Tensor = arguments["query"]
        self.key: Tensor = arguments["key"]
        self.input_layout: str = arguments["input_layout"]
        self.layout = self.input_layout.partition("_")[0]
        self.q = sizes(self.query, self.layout, self["num_heads"])
        self.groups: int = self["num_key_value_heads"] or self.q.heads
        self.is_packed, self.is_paged = "T" in self.layout, self["block_table"] is not None
        self.is_latent = self["query_rope"] is not None
        self.is_decoding = not self.is_packed and self.q.length == 1

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(self.names.get(name, ""))

    def named(self, *names: str) -> dict[str, Any]:
        """These arguments as the caller knows them."""
        return {self.names[name]: self[name] for name in names if name in self.names}

    @property
    def key_length(self) -> int | None:
        return None if self.is_paged else sizes(self.key, self.layout, self.groups).length

    @property
    def value_width(self) -> int:
        value = self["value"]
        if value.ndim == 3 and (self.is_paged or self.layout == "BSH"):
            return value.shape[2] // self.groups
        return value.shape[-1] * (value.shape[2] if value.ndim == 5 else 1)


@refuses(PROMPT, INCREMENTAL, source=host_code("FlashAttention"), families=("950",), typed=True)
def withdrawn(card: Card) -> None:
    card.fault("chip", "every call of this op", "npu_fused_infer_attention_score")


@misleads(FUSED, source=vllm_ascend("issue 15503"))
def bias_for_each_head(card: Card, pse_shift: Tensor | None, num_heads: int) -> None:
    if pse_shift is not None and pse_shift.ndim == 4 and pse_shift.shape[1] == 1 < num_heads:
        what = f"one pse_shift for {num_heads} heads"
        card.fault("pse_shift.heads", what, "one for each head", "expand it along that axis")


@misleads(FUSED, source=vllm_ascend("issue 15503"), families=A2_AND_A3)
def long_mask_over_pages(
    card: Card,
    atten_mask: Tensor | None,
    block_table: Tensor | None,
    sparse_mode: int,
    actual_seq_lengths_kv: list[int] | None,
) -> None:
    if block_table is None or atten_mask is None or sparse_mode:
        return
    if atten_mask.shape[:-1] == (1, 1, 1) and (keys := max(actual_seq_lengths_kv or [0])) > 512:
        what = f"one row of atten_mask over {keys} paged keys"
        card.fault("atten_mask.length", what, "512 keys at most", "pass a pse_shift for each head")


@refuses(FUSED, FUSED_V2, source=vllm_ascend("issue 6524"), families=A2_AND_A3)
def no_spare_queries(
    card: Card,
    query: Tensor,
    input_layout: str,
    actual_seq_lengths: list[int] | None,
    actual_seq_qlen: list[int] | None,
) -> None:
    ends, axis = actual_seq_lengths or actual_seq_qlen, input_layout.partition("_")[0].find("T")
    if ends and axis >= 0 and ends[-1] < query.shape[axis]:
        name = _spellings(card.op)["actual_seq_lengths"]
        what = f"{query.shape[axis]} queries with {name} that end at {ends[-1]}"
        instead = "cut off the padding, or make it one more sequence"
        card.fault(f"{name}.total", what, "running totals that end at the number of queries", instead)


@refuses(FUSED, FUSED_V2, source=vllm_ascend("pull request 12884"), families=("910B",))
def packed_heads(card: Card, query: Tensor, query_rope: Tensor | None, input_layout: str) -> None:
    """Reports differ on the 910_93, and on narrower heads that the manual does not list."""
    if input_layout == "TND" and query_rope is None:
        card.between(-inf, 256, head_size=query.shape[-1], instead=_WIDE_HEADS)


@refuses(FUSED, FUSED_V2, source=sglang("issue 25169"), families=A2_AND_A3)
def whole_pages(card: Card, key: Tensor, block_table: Tensor | None, block_size: int) -> None:
    if block_table is not None and key.is_floating_point():
        card.multiple(16, block_size=block_size)


@refuses(FUSED, FUSED_V2, source=vllm_ascend("pull request 10399"), families=A2_AND_A3)
def few_queries_for_tiles(card: Card, query: Tensor, key: Tensor, input_layout: str) -> None:
    """An int8 cache of five dimensions is in NZ order."""
    if key.ndim == 5 and key.dtype is I8 and query.is_floating_point() and input_layout == "BNSD":
        card.between(-inf, 16, query_length=query.shape[2], instead="dequantise the cache first")


@refuses(FUSED, FUSED_V2, source=vllm_ascend("pull request 7986"), families=("950",))
def no_spare_rows(card: Card, arguments: dict[str, Any]) -> None:
    if (call := Call(card.op, arguments)).is_paged:
        sequences = len(call["actual_seq_lengths"]) if call.is_packed else call.q.batch
        card.shape((sequences, "blocks"), block_table=call["block_table"], instead="cut off the padding")


@doubts(FUSED, source=manual("torch_npu-npu_fused_infer_attention_score"), families=A2_AND_A3)
def fused(card: Card, arguments: dict[str, Any]) -> None:
    _fused(card, Call(card.op, arguments), alignment=8)


@doubts(FUSED_V2, source=manual("torch_npu-npu_fused_infer_attention_score_v2"), families=A2_AND_A3)
def fused_v2(card: Card, arguments: dict[str, Any]) -> None:
    _fused(card, call := Call(card.op, arguments), alignment=16)
    if (sink := call["learnable_sink"]) is not None:
        card.dtype((BF16,), learnable_sink=sink)
        card.value(("TND", "NTD_TND"), input_layout=call.input_layout)
        card.between(-inf, 128, value_head_size=call.value_width)
        card.absent("with a learnable_sink", **call.named("pse_shift", "quant_scale2", *_SCALES))


@doubts(PROMPT, source=manual("torch_npu-npu_prompt_flash_attention"), families=(*A2_AND_A3, "310P"))
def prompt(card: Card, arguments: dict[str, Any]) -> None:
    _common(card, call := Call(card.op, arguments))
    card.value((*_PLAIN, "BNSD_BSND", "TND"), input_layout=call.input_layout)
    card.value((*range(5), *range(10, 15)), sparse_mode=call["sparse_mode"])
    _mask(card, call, call["sparse_mode"] % 10)
    if not call.is_packed:
        card.shape(call.key.shape, value=call["value"])
    if call.layout in ("BSH", "BSND"):
        card.between(-inf, 65534, hidden_size=call.q.heads * call.q.width)
    if card.family == "310P":
        _on_310p(card, call, batch=128, length=65535)
        card.absent(**call.named("actual_seq_lengths", "actual_seq_lengths_kv"))
        card.value((_UNLIMITED,), pre_tokens=call["pre_tokens"])
        card.value((0, _UNLIMITED), next_tokens=call["next_tokens"])
        card.value((0,), **call.named("sparse_mode"))
        card.value((0, call.q.heads), **call.named("num_key_value_heads"))


@doubts(INCREMENTAL, source=manual("torch_npu-npu_incre_flash_attention"), families=(*A2_AND_A3, "310P"))
def incremental(card: Card, arguments: dict[str, Any]) -> None:
    _common(card, call := Call(card.op, arguments))
    card.value(_PLAIN, input_layout=call.input_layout)
    card.value((0, 1), inner_precise=call["inner_precise"])
    card.shape(call.key.shape, value=call["value"])
    card.dtype((*HALVES, I8), key=call.key)
    card.dtype(HALVES, **call.named("antiquant_scale", "antiquant_offset"))
    if call.is_paged:
        _pages(card, call)
    if card.family == "310P":
        _on_310p(card, call, batch=256, length=65536)


def _on_310p(card: Card, call: Call, batch: int, length: int) -> None:
    card.dtype((F16,), query=call.query)
    card.absent(**call.named("pse_shift", "quant_scale2", "quant_offset2"))
    card.between(-inf, batch, batch_size=call.q.batch)
    card.between(-inf, length, query_length=call.q.length, key_length=call.key_length)


def _common(card: Card, call: Call) -> None:
    query, q, keys = call.query, call.q, call.key_length
    card.dtype((*HALVES, I8), query=query, instead="cast the query, key and value to float16 or bfloat16")
    if not call.key.is_floating_point():
        card.dtype((I8, I32), key=call.key)
    card.between(-inf, 512, head_size=q.width)
    card.between(-inf, 256, heads=q.heads)
    card.between(-inf, 128 if q.width % 16 and not call.is_decoding else 65536, batch_size=q.batch)
    card.between(-inf, 1 << 18 if call.is_decoding else 20 << 20, query_length=q.length, key_length=keys)
    if not call.is_latent:
        card.between(-inf, 64, heads_per_key_head=q.heads // call.groups)
    if (bias := call["pse_shift"]) is not None:
        card.dtype((F16 if query.dtype is I8 else query.dtype,), pse_shift=bias)
        rows = 1 if call.is_decoding else _at_least(bias, -2, q.length)
        biases = [(batch, q.heads, rows, "keys") for batch in (q.batch, 1)]
        card.shape(*biases, pse_shift=bias, instead="expand it to the first of these")
        card.multiple(16 if call.is_decoding else 1, head_size=q.width, instead=PAD_HEADS)
    if (scale := call["quant_scale2"]) is not None:
        card.dtype((F32, BF16) if query.dtype is BF16 else (F32,), **call.named("quant_scale2"))
        card.same_dtype(**call.named("quant_scale2", "quant_offset2"))
        card.shape(scale.shape, **call.named("quant_offset2"))
        card.multiple(1 if scale.numel() == 1 or call.is_decoding else 32, head_size=q.width)
    else:
        card.absent("without a scale for the result", **call.named("quant_offset2"))


def _at_least(table: Tensor, axis: int, least: int) -> int:
    """A table may be padded, but does not broadcast."""
    return max(table.shape[axis], least)


def _mask(card: Card, call: Call, sparse_mode: int) -> None:
    """The lowering holds a compressed mask to its size, and a full one to being large enough."""
    if (mask := call["atten_mask"]) is None or call.is_packed or sparse_mode > 1:
        return
    batch, rows = call.q.batch, _at_least(mask, -2, call.q.length)
    masks: list[Shape] = [(first, *ones, rows, "keys") for ones in ((1,), ()) for first in (batch, 1)]
    if not call.is_latent:
        masks.append((batch if call.is_decoding else rows, "keys"))
    card.shape(*masks, atten_mask=mask, instead="expand it to the first of these")


def _pages(card: Card, call: Call) -> None:
    cache, table, size = call.key, call["block_table"], call["block_size"]
    card.dtype((I32,), block_table=table, instead="pass block_table.int()")
    card.dtype((*HALVES, I8), key=cache)
    if call.is_packed or call.is_latent:
        card.between(-inf, 1024, block_size=size)
        card.multiple(16, block_size=size)
    elif not call.is_decoding:
        card.value((128, 256, 384, 512), block_size=size)
    else:
        card.multiple(32 if cache.dtype is I8 else 16, block_size=size)
    if cache.ndim == 3:
        card.between(-inf, 65535, key_hidden_size=cache.shape[2])
    elif cache.ndim == 4:
        merged, by_head = ("blocks", size, "hidden"), ("blocks", call.groups, size, "head_size")
        caches = (merged,) if call.layout in ("BSH", "BSND") and not call.is_latent else (merged, by_head)
        card.shape(*caches, key=cache, instead="merge the heads of each token, with flatten(2)")
    if call.is_decoding and not call.is_latent:
        for name, x in call.named("atten_mask", "pse_shift").items():
            if x is not None and call["sparse_mode"] not in (2, 3, 4):
                card.between(table.shape[1] * size, inf, **{f"{name}_columns": x.shape[-1]})  # type: ignore[arg-type]


def _fused(card: Card, call: Call, alignment: int) -> None:
    """`alignment` is that of a prefill's head size in half precision, on which the two pages differ."""
    _common(card, call)
    sparse_mode = call["sparse_mode"]
    _mask(card, call, sparse_mode)
    if call.is_decoding:
        card.value((0, 1), inner_precise=call["inner_precise"])
        card.between(-inf, 1024 if call.is_latent else 512, block_size=call["block_size"])
        if call.input_layout == "BNSD_BSND" and not call.is_latent:
            card.fault("input_layout.value", "BNSD_BSND with one query for each sequence", "BNSD there")
    else:
        card.value((0, 1, 2, 3, 4, *(9,) * call.is_latent), sparse_mode=sparse_mode)
        unit = {I8: 32, I32: 64}.get(call.key.dtype, alignment)
        card.multiple(unit, head_size=call.q.width, instead=PAD_HEADS)
    if call.input_layout.endswith("NBSD") and not call.is_packed:
        card.between(-inf, 16, query_length=call.q.length)
    if call.is_paged:
        _pages(card, call)
    if call.is_packed:
        _packed(card, call)
    if call.is_latent:
        _latent(card, call)
    if not call.key.is_floating_point():
        _quantised_keys(card, call)
    if (prefix := call["key_shared_prefix"]) is not None:
        card.same_dtype(**call.named("key", "key_shared_prefix", "value_shared_prefix"))
        card.shape(prefix.shape, value_shared_prefix=call["value_shared_prefix"])


def _packed(card: Card, call: Call) -> None:
    card.absent(f"in {call.input_layout}", **call.named("pse_shift", *_SCALES))
    card.between(-inf, 4096, sequences=len(call["actual_seq_lengths"]))
    if call.is_latent:
        return
    card.value(("TND", "NTD", "NTD_TND"), input_layout=call.input_layout)
    if (widths := (call.q.width, call.value_width)) not in _PACKED_WIDTHS and call.key.is_floating_point():
        what = "keys of size {} with values of size {} in {}".format(*widths, call.input_layout)
        accepts = "64, 128, 192 or 256 for both, or 192 with 128"
        instead = PAD_HEADS if call.q.width < 256 else _WIDE_HEADS
        card.fault("head_size.value", what, accepts, instead)


def _latent(card: Card, call: Call) -> None:
    """Multi-head latent attention, in which the rotary parts of queries and keys come apart."""
    card.absent("with a query_rope", **call.named("pse_shift", "key_shared_prefix", "quant_scale2"))
    if call.query.is_floating_point():
        card.same_dtype(**call.named("query", "query_rope", "key", "key_rope"))
    card.value((64,), rope_head_size=sizes(call["query_rope"], call.layout, call.q.heads).width)
    instead = "concatenate the rotary parts to the query and the key"
    if card.value(_LATENT_LAYOUTS, head_size=call.q.width, instead=instead):
        card.value(_LATENT_LAYOUTS[call.q.width], input_layout=call.input_layout)
    if call.q.width == 512:
        card.between(-inf, 128, heads=call.q.heads)  # The manual asks for a power of two, and cards do not.
        card.value((1,), num_key_value_heads=call.groups)
        card.value((0, 3, 4, 9), sparse_mode=call["sparse_mode"])


def _quantised_keys(card: Card, call: Call) -> None:
    """Odd modes have a scale for each token, and even ones a scale that serves all tokens."""
    if not call.query.is_floating_point():
        return
    apart = call["key_antiquant_scale"] is not None
    for part in ("key_", "value_") if apart else ("",):
        mode, factors = call[f"{part}antiquant_mode"], (f"{part}antiquant_scale", f"{part}antiquant_offset")
        card.dtype((F32,) if mode in (1, 3, 4, 5) else (call.query.dtype,), **call.named(*factors))
        card.value(range(6 if apart and call.is_decoding else 2), **call.named(f"{part}antiquant_mode"))
        if (scale := call[factors[0]]) is not None:
            card.shape(scale.shape, **call.named(factors[1]))
    if not apart:
        card.dtype((I8,), key=call.key)
        card.dtype(HALVES if call.is_decoding else (F16,), query=call.query)
    elif (modes := (call["key_antiquant_mode"], call["value_antiquant_mode"])) != (0, 1):
        card.value(modes[:1], **call.named("value_antiquant_mode"))
    if (call["key_antiquant_offset"] is None) != (call["value_antiquant_offset"] is None):
        card.given("beside the other offset", **call.named("key_antiquant_offset", "value_antiquant_offset"))
    if call.key.ndim == 5:
        card.dtype((BF16,), query=call.query)
        card.value((128,), head_size=call.q.width)
        card.value((128, 512), block_size=call["block_size"])
        card.between(-inf, 16, query_length=call.q.length)
    elif call.is_paged and not call.is_decoding:
        card.dtype(HALVES, key=call.key)
