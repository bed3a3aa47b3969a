"""Quantised tensors, as far as a card has them: they can be made, viewed, copied and read.

torch makes one only with a device's C++ allocator, so ours is a subclass around a plain tensor of integer codes.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from npujax.backend import private
from npujax.backend.private import OpOverload
from npujax.dispatch.define import host

aten = torch.ops.aten

_CODES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_NUMBERS = (aten.q_scale.default, aten.q_zero_point.default, aten.q_per_channel_axis.default)
_VECTORS = (aten.q_per_channel_scales.default, aten.q_per_channel_zero_points.default)
_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.as_strided.default,
)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} is not offered for quantised tensors on the npu. Use dequantize(), int_repr() or cpu() first"
    )


def _parameters(scheme: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and zero points, on the device and in a shape that broadcasts."""
    if scheme.qscheme() == torch.per_tensor_affine:
        scale, zero = torch.tensor(scheme.q_scale()), torch.tensor(scheme.q_zero_point())
    else:
        shape = [-1 if axis == scheme.q_per_channel_axis() else 1 for axis in range(like.ndim)]
        scale, zero = (
            scheme.q_per_channel_scales().view(shape),
            scheme.q_per_channel_zero_points().view(shape),
        )
    return scale.float().to(like.device), zero.to(like.device)


class QuantisedTensor(Tensor):
    _codes: Tensor
    _scheme: Tensor
    """A small quantised tensor on the CPU, which holds the dtype, the scales and the zero points."""

    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, scheme: Tensor) -> QuantisedTensor:
        self = Tensor._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), codes.storage_offset(), dtype=scheme.dtype, device=codes.device
        )
        self._codes, self._scheme = codes, scheme
        return self

    def qscheme(self) -> torch.qscheme:
        return self._scheme.qscheme()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse("Pickling")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def _on_the_cpu(self) -> Tensor:
        codes, scheme = self._codes.cpu(), self._scheme
        if self.qscheme() == torch.per_tensor_affine:
            return torch._make_per_tensor_quantized_tensor(codes, scheme.q_scale(), scheme.q_zero_point())
        scales, zeros = (vector(scheme) for vector in _VECTORS)
        return torch._make_per_channel_quantized_tensor(codes, scales, zeros, scheme.q_per_channel_axis())

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (self, *rest), kwargs = args, kwargs or {}
        if not isinstance(self, cls):
            _refuse(op.name())
        codes, scheme = self._codes, self._scheme
        if op in _NUMBERS:
            return op(scheme)
        if op in _VECTORS:
            return op(scheme).to(self.device)
        if op is aten.int_repr.default:
            return codes.clone()
        if op is aten.dequantize.self:
            scale, zero = _parameters(scheme, codes)
            return (codes.long() - zero).float() * scale
        if op in _COPIES or (op in _RESHAPES and self.qscheme() == torch.per_tensor_affine):
            return cls(op(codes, *rest, **kwargs), scheme)
        if op is aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            moved = cls(op(codes, **kwargs | {"dtype": None}), scheme)
            return moved if moved.device.type == "npu" else moved._on_the_cpu().to(moved.device)
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # As `to` is in inference mode.
            return result
        _refuse(op.name())


def _quantised(x: Tensor, scheme: Tensor) -> Tensor:
    if scheme.dtype not in _CODES or scheme.qscheme() not in (
        torch.per_tensor_affine,
        torch.per_channel_affine,
    ):
        _refuse(f"{scheme.qscheme()} with {scheme.dtype}")
    (scale, zero), limits = _parameters(scheme, x), torch.iinfo(_CODES[scheme.dtype])
    steps = (x * scale.reciprocal()).round().clamp(-(2.0**33), 2.0**33).long()
    return QuantisedTensor((steps + zero).clamp(limits.min, limits.max).to(_CODES[scheme.dtype]), scheme)


@host("quantize_per_tensor.default", "quantize_per_tensor.tensor_qparams")
def quantize_per_tensor(
    op: OpOverload, self: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype
) -> Tensor:
    blank = torch.zeros(1, dtype=self.dtype, device="cpu")
    return _quantised(self, torch.quantize_per_tensor(blank, float(scale), int(zero_point), dtype))


@host("quantize_per_channel.default")
def quantize_per_channel(
    op: OpOverload, self: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    shape = [length if each == axis else 1 for each, length in enumerate(self.shape)]
    blank = torch.zeros(shape, dtype=self.dtype, device="cpu")
    return _quantised(self, op(blank, scales.cpu(), zero_points.cpu(), axis, dtype))
