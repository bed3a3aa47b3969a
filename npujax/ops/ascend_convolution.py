"""Ascend's own names for convolutions, and its deformable one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.ops.custom import composite

Ints = list[int]

_OPERANDS = "Tensor input, Tensor weight, Tensor? bias"
_SWEEP = "int[] stride, int[] padding, int[] dilation, int groups"
_DEFORMED_SWEEP = """int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1,
    int deformable_groups=1, bool modulated=True"""


def _geometry(weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> tuple[Any, ...]:
    """ATen's arguments. Ascend reads one entry per spatial axis, and overlooks any more."""
    rank = weight.ndim - 2
    return stride[:rank], padding[:rank], dilation[:rank], False, [0] * rank, groups


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *sweep: Any) -> Tensor:
    return torch.convolution(x, weight, bias, *_geometry(weight, *sweep))


def convolution_backward(x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *sweep, wanted = rest
    geometry = _geometry(weight, *sweep)
    return torch.ops.aten.convolution_backward(grad, x, weight, weight.shape[:1], *geometry, wanted)


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Ints,
    output_padding: Ints,
    stride: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


for _name, _grad in ("npu_conv2d", "grad_output"), ("npu_conv3d", "grad"), ("npu_convolution", "grad_output"):
    composite(f"{_name}({_OPERANDS}, {_SWEEP}) -> Tensor")(convolution)
    composite(
        f"""{_name}_backward(Tensor input, Tensor {_grad}, Tensor weight, {_SWEEP}, bool[3] output_mask)
        -> (Tensor, Tensor, Tensor)"""
    )(convolution_backward)

for _name in "npu_conv_transpose2d", "npu_convolution_transpose":
    composite(
        f"""{_name}({_OPERANDS}, int[] padding, int[] output_padding, int[] stride, int[] dilation,
        int groups) -> Tensor"""
    )(transposed_convolution)


@composite(
    f"""npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, {_DEFORMED_SWEEP})
    -> (Tensor, Tensor)"""
)
def deformable_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None, *sweep: Any
) -> tuple[Tensor, Tensor]:
    """The result and the sampled windows, in float32 whatever it is given."""
    window, stride, padding, dilation, groups, *deformation = sweep
    if list(weight.shape[2:]) != window:
        raise RuntimeError(f"npu_deformable_conv2d: kernel_size {window} is not that of {list(weight.shape)}")
    windows = torch.ops.npujax.deformed_windows(
        x.float(), offset.float(), window, stride, padding, dilation, *deformation
    )
    bias = None if bias is None else bias.float()
    return convolution(windows, weight.float(), bias, window, [0, 0], [1, 1], groups), windows


@composite(
    f"""npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight,
    Tensor offset, {_DEFORMED_SWEEP}) -> (Tensor, Tensor, Tensor, Tensor)"""
)
def deformable_convolution_backward(
    x: Tensor, grad: Tensor, windows: Tensor, weight: Tensor, offset: Tensor, *sweep: Any
) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight, the offset and the bias."""
    window, stride, padding, dilation, groups, *deformation = sweep
    of_windows, of_weight, of_bias = convolution_backward(
        windows.float(), grad.float(), weight.float(), window, [0, 0], [1, 1], groups, [True] * 3
    )
    of_input, of_offset = torch.ops.npujax.deformed_windows_backward(
        of_windows, x.float(), offset.float(), window, stride, padding, dilation, *deformation
    )
    return of_input, of_weight, of_offset, of_bias
