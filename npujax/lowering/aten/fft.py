"""Fourier transforms. torch builds all of `torch.fft`, `stft` and `istft` on these three."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from npujax.lowering.registry import lowering

# torch's `normalization` divides by 1, √n or n. NumPy's `norm` names the direction that divides by n.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@lowering("_fft_c2c", meta=False)
def c2c(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD[normalization])
    return jnp.fft.ifftn(x, axes=dims, norm=_INVERSE[normalization])


@lowering("_fft_r2c", meta=False)
def r2c(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims, norm=_FORWARD[normalization])


@lowering("_fft_c2r", meta=False)
def c2r(x: Array, dims: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last_dim_size]
    return jnp.fft.irfftn(x, sizes, dims, norm=_INVERSE[normalization])
