"""Choosing the best few: a mixture's experts for each token, or the tokens worth sampling."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.quantisation.operands import expect_floats, expect_indices, expect_rank
from npujax.lowering.aten.sorting import sort
from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.checks import in_bounds, require
from npujax.lowering.registry import lowering


def _top(scores: Array, k: int) -> tuple[Array, Array]:
    """Among equal scores, the first wins."""
    expect(0 <= k <= scores.shape[-1], f"cannot choose {k} out of {scores.shape[-1]}")
    return lax.top_k(scores, k)


def _unless_finished(experts: Array, finished: Array | None, x: Array) -> Array:
    """A finished row goes to the expert after the last."""
    if finished is None:
        return experts
    expect(finished.shape == x.shape[:-1], f"finished must be {x.shape[:-1]}, but got {finished.shape}")
    return jnp.where(finished[..., None], x.shape[-1], experts)


@lowering(
    schema="npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)"
)
def gating_top_k_softmax(x: Array, finished: Array | None, k: int) -> tuple[Array, Array, Array]:
    expect_rank((2, 3), x=x)
    expect_floats(x=x)
    weights, experts = _top(jax.nn.softmax(x), k)
    rows = jnp.arange(experts.size, dtype=jnp.int32).reshape(k, math.prod(x.shape[:-1])).T
    return weights, _unless_finished(experts, finished, x), rows.reshape(experts.shape)


@lowering(
    schema="""npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0,
    bool? output_softmax=False) -> (Tensor, Tensor, Tensor)""",
    wide=(2,),
)
def gating_top_k_softmax_v2(
    x: Array, k: int, finished: Array | None, renorm: int | None, output_softmax: bool | None
) -> tuple[Array, Array, Array]:
    expect_one_of("renorm", renorm or 0, (0, 1))
    expect_rank((2, 3), x=x)
    expect_floats(x=x)
    scores = x if renorm else jax.nn.softmax(x)
    weights, experts = _top(scores, k)
    weights = jax.nn.softmax(weights) if renorm else weights
    probabilities = scores if output_softmax and not renorm else jnp.zeros(0, x.dtype)
    return weights, _unless_finished(experts, finished, x), probabilities


def _within_best_groups(scores: Array, count: int, kept: int, leaders: int) -> Array:
    """Hides the experts outside the `kept` groups whose best `leaders` scores add up to most."""
    rows, experts = scores.shape
    expect(count > 0 and experts % count == 0, f"group_count {count} must divide the {experts} experts")
    grouped = scores.reshape(rows, count, experts // count)
    best = _top(_top(grouped, leaders)[0].sum(-1), kept)[1]
    chosen = (best[..., None] == jnp.arange(count)).any(1)
    return jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _looked_up(x: Array, k: int, input_ids: Array, tid2eid: Array) -> Array:
    """Routing by hash: a table names the experts of each token id, whatever their scores."""
    expect_indices(input_ids=input_ids, tid2eid=tid2eid)
    expect(input_ids.shape == x.shape[:1], f"input_ids must be {x.shape[:1]}, but got {input_ids.shape}")
    expect(tid2eid.shape[1:] == (k,), f"tid2eid must be a matrix of {k} columns, but got {tid2eid.shape}")
    return in_bounds(tid2eid[in_bounds(input_ids, len(tid2eid), 0)], x.shape[1], 1).astype(jnp.int32)


@lowering(
    schema="""npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,
    Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0,
    int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20)
    -> (Tensor, Tensor, Tensor)""",
    grad=(0,),
    wide=(2,),
    ignores={"out_flag": "without it, a card leaves the last result undefined"},
)
def gating_top_k(
    x: Array,
    k: int,
    bias: Array | None,
    input_ids: Array | None,
    tid2eid: Array | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    """The bias steers the choice, and stays out of the weights."""
    expect_one_of("group_select_mode", group_select_mode, (0, 1))
    expect_one_of("renorm", renorm, (0, 1))
    expect_one_of("norm_type", norm_type, (0, 1))
    expect(x.ndim == 2, f"x must be a matrix, but got {x.shape}")
    expect(
        bias is None or bias.shape == x.shape[1:],
        f"bias must have one element for each of {x.shape[1]} experts",
    )
    expect_floats(x=x)
    expect(k > 0 and k_group > 0, f"k and k_group must be positive, but got {k} and {k_group}")
    expect((input_ids is None) == (tid2eid is None), "input_ids and tid2eid go together")
    scores = jax.nn.sigmoid(x) if norm_type else jax.nn.softmax(x)
    if input_ids is not None and tid2eid is not None:
        experts = _looked_up(x, k, input_ids, tid2eid)
    else:
        expect(k * group_count <= k_group * x.shape[1], f"{k_group} groups hold fewer than {k} experts")
        steered = scores if bias is None else scores + bias
        experts = _top(_within_best_groups(steered, group_count, k_group, 1 + group_select_mode), k)[1]
    weights = jnp.take_along_axis(scores, experts, 1)
    if norm_type or renorm:
        weights /= weights.sum(1, keepdims=True) + eps
    return weights * routed_scaling_factor, experts, scores


@lowering(schema="npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(logits: Array, p: Array | None, k: Array | None) -> Array:
    expect(logits.ndim == 2, f"logits must be a matrix, but got {logits.shape}")
    expect(p is not None or k is not None, "p and k cannot both be None")
    expect_indices(k=k)
    rows, width = logits.shape
    expect(all(x is None or x.shape == (rows,) for x in (p, k)), f"p and k must have the shape ({rows},)")
    if not width:
        return logits
    rising, order = sort(logits, dim=1, descending=False)
    if k is not None:
        require((k > 0) & (k <= width), RuntimeError, f"k must be between 1 and {width}, but got {{}}", k)
        least = jnp.take_along_axis(rising, width - k[:, None], 1)
        rising = jnp.where(rising < least, -jnp.inf, rising)
    if p is not None:
        in_tail = jax.nn.softmax(rising).cumsum(1) <= 1 - p[:, None]
        rising = jnp.where(in_tail.at[:, -1].set(False), -jnp.inf, rising)
    return jnp.put_along_axis(logits, order, rising, 1, inplace=False)
