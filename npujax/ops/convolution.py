"""The many spellings of a convolution, each sent to `convolution` or `convolution_backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.backend import schema
from npujax.backend.private import OpOverload
from npujax.dispatch import calls
from npujax.dispatch.define import composite
from npujax.lowering.aten.convolution import check_dtypes

aten = torch.ops.aten

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_PLAIN = {
    "stride": [1],
    "padding": [0],
    "dilation": [1],
    "transposed": False,
    "output_padding": [0],
    "groups": 1,
}
"""The options of `convolution`, in order, with the values that a spelling means if it lacks one."""


def _by_name(op: OpOverload, args: Sequence[Any]) -> dict[str, Any]:
    return {**_PLAIN, **schema.defaults(op), **dict(zip(schema.names(op), args))}


@composite("convolution_overrideable", "_convolution")
def convolution(op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return calls.run(aten.convolution.default, x, weight, bias, *options[: len(_PLAIN)])


@composite("convolution_backward")
def convolution_backward(op: OpOverload, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Gradients:
    check_dtypes(x, weight=weight, grad_output=grad)
    wants_x, wants_weight, wants_bias = options[-1]
    grad_x = grad_weight = None
    if wants_x or wants_weight:
        grad_x, grad_weight = calls.run("npujax::convolution_backward", grad, x, weight, *options)
    if not wants_bias:
        return grad_x, grad_weight, None
    # An input without channels gives an output without any, whatever the bias has.
    return (
        grad_x,
        grad_weight,
        grad.sum([0, *range(2, grad.ndim)]) if x.shape[1] else grad.new_zeros(options[0]),
    )


@composite(
    "_slow_conv2d_forward",
    "slow_conv3d_forward",
    "slow_conv_dilated2d",
    "slow_conv_dilated3d",
    "slow_conv_transpose2d",
    "slow_conv_transpose3d",
    "_conv_depthwise2d",
    "conv_depthwise3d",
    "_nnpack_spatial_convolution",
)
def specialised(op: OpOverload, x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    if x.ndim == weight.ndim - 1:
        return specialised(op, x[None], weight, *args)[0]
    given = _by_name(op, (x, weight, *args))
    given.update(transposed="transpose" in op.name(), groups=x.shape[1] if "depthwise" in op.name() else 1)
    return convolution(op, x, weight, given["bias"], *(given[name] for name in _PLAIN))


@composite("convolution_backward_overrideable", "_slow_conv2d_backward.output_mask")
def specialised_backward(op: OpOverload, *args: Any) -> Gradients:
    given = _by_name(op, args)
    return convolution_backward(op, *args[:3], None, *(given[name] for name in _PLAIN), given["output_mask"])


@composite("conv_tbc")
def conv_tbc(op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """Time, batch, channel."""
    options = {**_PLAIN, "padding": [pad]}.values()
    y = convolution(op, x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, *options)
    return y.permute(2, 0, 1).contiguous()
