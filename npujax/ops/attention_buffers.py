"""The buffers that a graph allocates for attention before it captures the op: results, and workspaces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npujax.config.dtype_codes import NAMES
from npujax.dispatch.define import composite
from npujax.lowering.ascend.attention import atb_attention, atb_latent, infer_attention
from npujax.lowering.ascend.attention.fusion_attention import LANES
from npujax.ops.fusion_attention import workspace

composite(
    schema=f"atb::_npu_paged_attention_v2_get_workspace({atb_attention.PAGED_V2}, Tensor out) -> Tensor"
)(workspace)


@composite(
    schema=f"""atb::_npu_multi_head_latent_attention_get_workspace.lse({atb_latent.LATENT}, bool return_lse,
    {atb_latent.LATENT_MODES}) -> Tensor"""
)
def latent_workspace(q_nope: Tensor, **arguments: Any) -> Tensor:
    return workspace(q_nope)


def _sizes(name: str, x: Tensor, layout: str, heads: int) -> dict[str, int]:
    """The length of each axis, by its letter."""
    if x.ndim != len(layout) or heads <= 0:
        raise RuntimeError(f"{name} of size {list(x.shape)} is not {layout} with {heads} heads")
    sizes = dict(zip(layout, x.shape))
    return {"B": 1, "N": heads, "D": sizes.get("H", 0) // heads} | sizes


def _shape(layout: str, sizes: dict[str, int]) -> list[int]:
    return [sizes["N"] * sizes["D"] if axis == "H" else sizes[axis] for axis in layout]


@composite(
    schema="""_npu_fused_infer_attention_score_infer_output(Tensor query, Tensor value, *, str input_layout="BSH",
    Tensor? quant_scale2=None, Tensor? block_table=None, int num_heads=1, int num_key_value_heads=0,
    bool softmax_lse_flag=False, Tensor? query_rope=None) -> (Tensor, Tensor)"""
)
@composite(
    schema="""_npu_fused_infer_attention_score_v2_infer_output(Tensor query, Tensor value, *, int? query_dtype=None,
    int? value_dtype=None, str input_layout="BSH", Tensor? quant_scale_out=None, Tensor? block_table=None,
    int num_query_heads=1, int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None,
    int? out_dtype=None) -> (Tensor, Tensor)""",
    renames=infer_attention.V2_NAMES,
)
def inference_results(
    query: Tensor,
    value: Tensor,
    input_layout: str,
    quant_scale2: Tensor | None,
    block_table: Tensor | None,
    num_heads: int,
    num_key_value_heads: int,
    softmax_lse_flag: bool,
    query_rope: Tensor | None,
    out_dtype: int | None = None,
) -> tuple[Tensor, Tensor]:
    if input_layout not in infer_attention.LAYOUTS:
        raise RuntimeError(
            f"input_layout must be one of {', '.join(infer_attention.LAYOUTS)}, but got {input_layout}"
        )
    if out_dtype is not None and out_dtype not in NAMES:
        raise RuntimeError(f"out_dtype must stand for a dtype, but got {out_dtype}")
    layout, _, result_layout = input_layout.partition("_")
    sizes, groups = _sizes("query", query, layout, num_heads), num_key_value_heads or num_heads
    if block_table is not None and value.ndim == 5:
        width = value.shape[2] * value.shape[4]
    else:
        width = _sizes(
            "value", value, layout if block_table is None else "BSH" if value.ndim == 3 else "BNSD", groups
        )["D"]
    sizes["D"] = width * (8 if value.dtype is torch.int32 else 1)
    dtype = (
        query.dtype if query.element_size() > 1 else torch.float16 if query_rope is None else query_rope.dtype
    )
    if out_dtype is not None and (quant_scale2 is not None or query.element_size() == 1):
        dtype = getattr(torch, NAMES[out_dtype], torch.uint8)
    elif quant_scale2 is not None:
        dtype = torch.int8
    result = query.new_empty(_shape(result_layout or layout, sizes), dtype=dtype)
    lse = [*_shape("TN" if "T" in layout else "BNS", sizes), 1] if softmax_lse_flag else [0]
    return result, query.new_empty(lse, dtype=torch.float32)


@composite(
    schema="""_npu_fusion_attention_v3_infer_output(Tensor query, Tensor key, Tensor value, int head_num,
    str input_layout) -> (Tensor, Tensor, Tensor)"""
)
def training_results(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str
) -> tuple[Tensor, ...]:
    layout = input_layout.upper()
    if layout not in ("BSH", "SBH", "BSND", "BNSD", "TND"):
        raise RuntimeError(f"input_layout must be BSH, SBH, BSND, BNSD or TND, but got {input_layout}")
    sizes = _sizes("query", query, layout, head_num)
    groups = key.shape[-1] // sizes["D"] if "H" in layout else head_num
    sizes["D"] = _sizes("value", value, layout, groups)["D"]
    statistic = [*_shape("TN" if layout == "TND" else "BNS", sizes), LANES]
    return query.new_empty(_shape(layout, sizes)), *(
        query.new_empty(statistic, dtype=torch.float32) for _ in range(2)
    )


@composite(
    schema="""_npu_fusion_attention_grad_v3_infer_output(Tensor query, Tensor key, Tensor value, Tensor? pse=None,
    Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"""
)
def training_gradients(
    query: Tensor, key: Tensor, value: Tensor, pse: Tensor | None, sink: Tensor | None
) -> tuple[Tensor, ...]:
    return tuple(
        query.new_empty(0) if x is None else x.new_empty(x.shape) for x in (query, key, value, pse, sink)
    )
