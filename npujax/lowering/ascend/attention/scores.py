"""Softmax over attention scores, for models that form the scores themselves."""

from __future__ import annotations

import jax
from jax import Array

from npujax.lowering.registry import lowering
from npujax.precision import Precision


@lowering(
    schema="""npu_masked_softmax_with_rel_pos_bias(Tensor x, Tensor? atten_mask, Tensor relative_pos_bias,
    float scale_value=1.0, int inner_precision_mode=0) -> Tensor""",
)
def masked_softmax_with_rel_pos_bias(
    x: Array, atten_mask: Array | None, relative_pos_bias: Array, scale_value: float
) -> Array:
    """`x` is (batch, windows, heads, rows, columns), or has the first two merged. The mask is by window."""
    scores = x * scale_value
    if atten_mask is not None:
        mask = atten_mask.reshape(-1, 1, *x.shape[-2:])
        scores = scores.reshape(-1, len(mask), *x.shape[-3:]) + mask
    return jax.nn.softmax(scores + relative_pos_bias.reshape(x.shape[-3:])).reshape(x.shape)


@lowering(schema="npu_attn_softmax_(Tensor(a!) self) -> Tensor(a!)")
def attn_softmax(x: Array) -> Array:
    return jax.nn.softmax(x)


@lowering(
    schema="npu_attn_softmax_backward_(Tensor(a!) self, Tensor grad_output, Tensor values) -> Tensor(a!)",
    precision=Precision.MATMUL,
    keep=("self",),
)
def attn_softmax_backward(x: Array, grad_output: Array, values: Array) -> Array:
    """From the probabilities to the gradient of the scores, given that of `probabilities @ values`."""
    grad = grad_output @ values.mT
    return x * (grad - (grad * x).sum(-1, keepdims=True))
