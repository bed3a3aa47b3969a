"""The small fused ops of a transformer layer: RMS norm, gated activations and rotary embedding."""

from __future__ import annotations

from jax import Array, lax

from npujax.lowering.ascend.define import expect, fused


@fused(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", grad=(0,), wide=(1,)
)
def rms_norm(x: Array, gamma: Array, epsilon: float) -> tuple[Array, Array]:
    """The result, and the reciprocal of the root mean square over gamma's axes."""
    first = x.ndim - gamma.ndim
    expect(
        first >= 0 and x.shape[first:] == gamma.shape, f"gamma {gamma.shape} must match the end of {x.shape}"
    )
    rstd = lax.rsqrt((x * x).mean(tuple(range(first, x.ndim)), keepdims=True) + epsilon)
    return x * rstd * gamma, rstd
