"""`torch.autocast("npu")`: the casts that Ascend puts in front of each op. Other ops fall through.

The lists are CUDA's, without `linalg_vecdot`, `vdot`, `rms_norm` and the upsampling ops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npujax.backend import private, registration, schema
from npujax.backend.private import OpOverload

LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp norm.Scalar norm.ScalarOpt_dim
"""
FLOAT32_UNLESS_TOLD = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
WHOLE_LAYERS = "lstm.input lstm.data gru.input gru.data"
"""Single kernels on Ascend, and in no list. They may get half inputs from the layer before, so they promote."""

_KEY = "AutocastPrivateUse1"


def _is_eligible(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.dtype is not torch.float64
        and x.device.type == "npu"
    )


def _eligible(args: Any) -> Iterator[Tensor]:
    for x in args:
        yield from _eligible(x) if isinstance(x, list) else filter(_is_eligible, [x])


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list):
        return [_cast(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) and x.dtype is not dtype else x


def _call_in(dtype: torch.dtype, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*[_cast(x, dtype) for x in args], **{name: _cast(x, dtype) for name, x in kwargs.items()})


def _lower_precision(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.get_autocast_dtype("npu"), op, args, kwargs)


def _float32(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.float32, op, args, kwargs)


def _float32_unless_told(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_eligible(args[0]) and not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _widest(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtypes = {x.dtype for x in _eligible(args)}
    return op(*args, **kwargs) if len(dtypes) < 2 else _float32(op, args, kwargs)


def _refuse(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, since their gradients overflow in float16. "
        "Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead"
    )


def _kernel(op: OpOverload, policy: Callable[..., Any]) -> Callable[..., Any]:
    @private.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.below_autocast():
            return policy(op, args, kwargs)

    return kernel


def register() -> None:
    registration.library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    aten = registration.library("aten")
    for names, policy in (
        (LOWER_PRECISION, _lower_precision),
        (FLOAT32, _float32),
        (FLOAT32_UNLESS_TOLD, _float32_unless_told),
        (f"{WIDEST} {WHOLE_LAYERS}", _widest),
        ("binary_cross_entropy", _refuse),
    ):
        for name in names.split():
            op = schema.named(f"aten::{name}")
            aten.impl(op, _kernel(op, policy), _KEY)
