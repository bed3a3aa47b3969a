"""Attention for training on floats of one byte, which share a scale in blocks of tokens."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.ascend.attention import attending, eight_bits
from npujax.lowering.ascend.attention.attending import from_layout, to_layout
from npujax.lowering.ascend.quantisation.blocks import Blocks
from npujax.lowering.by_name import expect, expect_one_of
from npujax.lowering.registry import Typed, lowering
from npujax.precision import Precision

FORWARD = """Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, Tensor d_scale_q,
    Tensor d_scale_k, Tensor d_scale_v, Tensor? p_scale=None, float scale=1., int? query_dtype=None"""
# The tokens that share a scale, as in upstream's tests.
_QUERY_BLOCK, _KEY_BLOCK, _VALUE_BLOCK, _BACKWARD_BLOCK = 128, 256, 512, 512


def _layout(input_layout: str, query_dtype: int | None, query: Array, *others: Array) -> str:
    expect_one_of("input_layout", input_layout.upper(), ("BSH", "SBH", "BSND", "BNSD"))
    expect_one_of("the dtype of query", query.dtype.name, ("uint8", "float8_e4m3fn", "float8_e5m2"))
    expect(all(x.dtype == query.dtype for x in others), "the quantised tensors must have one dtype")
    eight_bits.expect_kind("query", query.dtype, query_dtype)
    return input_layout.upper()


def _dequantised(name: str, x: Array, layout: str, scale: Array, block: int) -> Array:
    """As [batch, head, token, feature]. The scales tell how many heads there are."""
    expect(scale.ndim == 4, f"the scales of {name} must have 4 dimensions, but have size {scale.shape}")
    x = from_layout(name, eight_bits.widened(x), layout, scale.shape[1])
    cut = Blocks(2, x.shape[2], block)
    wanted = (*x.shape[:2], cut.slots, 1)
    expect(scale.shape == wanted, f"{name} needs scales of size {wanted}, one for each {block} tokens")
    return x * cut.spread(scale.astype(jnp.float32))


def _rounded(x: Array, name: str, scale: Array | None, like: Array) -> Array:
    """What is left of `x` once it has been scaled and stored in the type of `like`."""
    expect(scale is None or scale.size == 1, f"{name} must be one number")
    factor = 1 if scale is None else scale.astype(jnp.float32).reshape(())
    return eight_bits.widened(eight_bits.narrowed(x * factor, like.dtype)) / factor


@lowering(
    schema=f"npujax::npu_quant_fusion_attention({FORWARD}) -> (Tensor, Tensor, Tensor)",
    precision=Precision.EXACT,
)
def quant_attention(
    query: Array,
    key: Array,
    value: Array,
    head_num: int,
    input_layout: str,
    d_scale_q: Array,
    d_scale_k: Array,
    d_scale_v: Array,
    p_scale: Array | None,
    scale: float,
    query_dtype: int | None,
) -> tuple[Typed, Array, Array]:
    layout = _layout(input_layout, query_dtype, query, key, value)
    q = _dequantised("query", query, layout, d_scale_q, _QUERY_BLOCK)
    k = _dequantised("key", key, layout, d_scale_k, _KEY_BLOCK)
    v = _dequantised("value", value, layout, d_scale_v, _VALUE_BLOCK)
    expect(q.shape[1] == head_num, f"query has {q.shape[1]} heads, not {head_num}")
    output, peak, total = attending.attend(
        *(q, k, v, attending.padded("query", q), attending.padded("key", k), [attending.scaling(scale)]),
        weigh=lambda powers, grid: _rounded(powers, "p_scale", p_scale, query),
    )
    return Typed(to_layout(output, layout), jnp.bfloat16), peak, total


@lowering(
    schema="""npu_quant_fusion_attention_backward(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, Tensor d_scale_q, Tensor d_scale_k, Tensor d_scale_v, Tensor d_scale_dy, *,
    Tensor? p_scale=None, Tensor? ds_scale=None, Tensor? softmax_max=None, Tensor? softmax_sum=None,
    Tensor? attention_in=None, float scale_value=1., int? query_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    precision=Precision.EXACT,
)
def quant_attention_backward(
    query: Array,
    key: Array,
    value: Array,
    dy: Array,
    head_num: int,
    input_layout: str,
    d_scale_q: Array,
    d_scale_k: Array,
    d_scale_v: Array,
    d_scale_dy: Array,
    p_scale: Array | None,
    ds_scale: Array | None,
    softmax_max: Array | None,
    softmax_sum: Array | None,
    attention_in: Array | None,
    scale_value: float,
    query_dtype: int | None,
) -> list[Typed]:
    """The softmax and the gradient of the scores are each rounded to one byte before their products."""
    layout = _layout(input_layout, query_dtype, query, key, value, dy)
    given = [x for x in (softmax_max, softmax_sum, attention_in) if x is not None]
    expect(len(given) == 3, "softmax_max, softmax_sum and attention_in are required")
    peak, total, result = (x.astype(jnp.float32) for x in given)
    tensors = {"query": (query, d_scale_q), "key": (key, d_scale_k), "value": (value, d_scale_v)}
    q, k, v, grad = (
        _dequantised(name, x, layout, scale, _BACKWARD_BLOCK)
        for name, (x, scale) in (tensors | {"dy": (dy, d_scale_dy)}).items()
    )
    result = from_layout("attention_in", result, layout, head_num)
    (batch, heads, length, width), groups = q.shape, k.shape[1]
    expect(
        k.shape[:3] == v.shape[:3] and k.shape[::3] == (batch, width) and groups and heads % groups == 0,
        f"query {q.shape}, key {k.shape} and value {v.shape}, seen as BNSD, do not match",
    )
    rows = (batch, heads, length)
    expect(grad.shape == result.shape == (*rows, v.shape[3]), "dy and attention_in must be like the result")
    expect(peak.shape == total.shape == (*rows, 1), f"softmax_max and softmax_sum must be {(*rows, 1)}")

    def of_group(arrays: list[Array]) -> tuple[Array, Array, Array]:
        q, k, v, grad, result, peak, total = arrays
        softmax = jnp.exp(q @ k.T * scale_value - peak) / total
        of_scores = softmax * (grad @ v.T - (grad * result).sum(1, keepdims=True))
        of_scores = _rounded(of_scores, "ds_scale", ds_scale, query) * scale_value
        return of_scores @ k, of_scores.T @ q, _rounded(softmax, "p_scale", p_scale, query).T @ grad

    by_group = [
        x.reshape(batch * groups, x.shape[1] // groups * x.shape[2], x.shape[3])
        for x in (q, k, v, grad, result, peak, total)
    ]
    gradients = [
        to_layout(dx.reshape(x.shape), layout) for dx, x in zip(lax.map(of_group, by_group), (q, k, v))
    ]
    of_pse, of_rope, of_sink = jnp.zeros(0), jnp.zeros(()), Typed(jnp.zeros(0), jnp.float32)  # It has none.
    return [*(Typed(x, jnp.bfloat16) for x in (*gradients, of_pse, of_rope, of_rope)), of_sink]
