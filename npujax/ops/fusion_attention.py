"""The torch side of Ascend's attention ops: the seeds of their dropout, and workspaces."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake

from npujax.backend import generator
from npujax.compile.capture import Captured, capture
from npujax.dispatch.routes import handler
from npujax.formats.ids import Format
from npujax.graph import Type, scalar
from npujax.lowering.ascend.attention import atb_attention, infer_attention
from npujax.ops.composites import library
from npujax.ops.custom import composite
from npujax.runtime.stream import stream
from npujax.tensor.geometry import contiguous
from npujax.tensor.storage import emit, wrap

library.define("draw(Tensor like) -> (Tensor, Tensor)", tags=(torch.Tag.nondeterministic_seeded,))
library.impl("draw", lambda like: tuple(like.new_empty(1, dtype=torch.int64) for _ in range(2)), "Meta")


@functools.cache
def _drawing() -> Captured:
    word = scalar(0).type
    array = Type((), word.dtype)
    return capture("draw", [word] * 2, lambda words: [emit("convert", array, w) for w in words])._replace(
        draws=1
    )


@handler("npujax::draw")
def draw(op: OpOverload, like: Tensor) -> tuple[Tensor, ...]:
    """The generator's seed and offset as tensors, which a compiled or captured graph draws anew each time."""
    return tuple(wrap(word, contiguous(torch.int64, ()), Format.ND).view(1) for word in _drawing().record([]))


def _words(numbers: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=like.device)


def _attend(
    query: Tensor, inner_precise: int, gen_mask_parallel: bool, sync: bool, **arguments: Any
) -> list[Tensor]:
    arguments = {name.replace("tockens", "tokens"): x for name, x in arguments.items()}
    for name in ("prefix", "actual_seq_qlen", "actual_seq_kvlen"):
        if isinstance(arguments[name], list):
            arguments[name] = _words(arguments[name], query)
    return [*torch.ops.npujax.npu_fusion_attention(query, **arguments), query.new_empty(0)]


def _schema(
    name: str, window: str, lengths: str, tail: str, star: str = "", rope: str = "", pse: str = ""
) -> str:
    return f"""{name}(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {star}
        Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, {rope} float scale=1.,
        float keep_prob=1., int pre_{window}=2147483647, int next_{window}=2147483647, int inner_precise=0,
        int[]? prefix=None, {lengths}? actual_seq_qlen=None, {lengths}? actual_seq_kvlen=None,
        int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, {pse} str softmax_layout="",
        Tensor? sink=None{tail}"""


_SEEDED = """, Tensor? dropout_mask=None, int seed=0, int offset=0)
    -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""


@composite(_schema("npu_fusion_attention", "tockens", "int[]", _SEEDED))
@composite(
    _schema(
        "npu_fusion_attention_v2",
        "tokens",
        "int[]",
        _SEEDED,
        star="*,",
        rope="Tensor? query_rope=None, Tensor? key_rope=None,",
        pse="int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None,",
    )
)
def fusion_attention(query: Tensor, seed: int, offset: int, **arguments: Any) -> tuple[Any, ...]:
    """Behind its tensors come the seed and offset of the dropout, and the number of scores."""
    words: Sequence[Tensor | None] = (None, None)
    if arguments["keep_prob"] < 1 and arguments["dropout_mask"] is None:
        if not seed and (stream.capturing or is_fake(query)):  # Numbers would be the same in every run.
            words = torch.ops.npujax.draw(query.detach())
        else:
            seed, offset = (seed, offset) if seed else generator.draw(None, query.device.index or 0)
            words = _words([seed], query), _words([offset], query)
    results = _attend(query, seed=words[0], offset=words[1], **arguments)
    return *results, seed, offset, 0 if is_fake(query) else _score_count(results[1], **arguments)


def _score_count(statistic: Tensor, key: Tensor, input_layout: str, head_num: int, **arguments: Any) -> int:
    if (axis := input_layout.upper().find("S")) >= 0:
        return math.prod(statistic.shape[:3]) * key.shape[axis]
    queries, keys = (
        [max(b - a, 0) for a, b in zip([0, *ends], ends)]
        for ends in (arguments["actual_seq_qlen"], arguments["actual_seq_kvlen"])
    )
    return head_num * sum(m * n for m, n in zip(queries, keys))


@composite(_schema("npu_fusion_attention_v3", "tockens", "Tensor", f") -> ({', '.join(['Tensor'] * 6)})"))
def fusion_attention_v3(query: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    if arguments["keep_prob"] < 1:
        seed, offset = torch.ops.npujax.draw(query.detach())
    else:
        seed, offset = (query.new_zeros(1, dtype=torch.int64) for _ in range(2))
    return *_attend(query, seed=seed, offset=offset, **arguments), seed, offset


@composite(
    """_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *,
    bool? parallel=True, bool? sync=None) -> Tensor"""
)
def seeded_dropout_mask(
    like: Tensor, size: list[int], p: float, seed: int, offset: int, *tuning: Any
) -> Tensor:
    return torch.ops.npujax.dropout_bits(
        _words([seed], like)[0], _words([offset], like)[0], math.prod(size), p
    )


@composite(
    """npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? layout=None,
    Device? device=None, bool? pin_memory=None) -> Tensor"""
)
def dropout_mask(size: list[int], p: float, device: torch.device | None, **options: Any) -> Tensor:
    seed, offset = torch.ops.npujax.draw(torch.empty(0, device=device or "npu"))
    return torch.ops.npujax.dropout_bits(seed[0], offset[0], math.prod(size), p)


def workspace(query: Tensor, *_: Any) -> Tensor:
    """XLA plans its own scratch memory, so the ops accept any workspace and need none."""
    return query.new_empty(0, dtype=torch.uint8)


for _name, _parameters in infer_attention.PARAMETERS.items():
    composite(f"_{_name}_get_max_workspace({_parameters}) -> Tensor")(workspace)
composite(f"atb::_npu_paged_attention_get_workspace({atb_attention.PAGED}, Tensor out) -> Tensor")(workspace)
