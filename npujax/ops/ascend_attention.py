"""Training attention that writes into a graph's buffers, and that on floats of one byte."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npujax.backend.private import is_fake
from npujax.dispatch.define import composite
from npujax.lowering.ascend.attention import quant_attention
from npujax.lowering.registry import LOWERINGS
from npujax.ops.fusion_attention import workspace


@composite(
    schema=f"""npu_quant_fusion_attention({quant_attention.FORWARD})
    -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""
)
def quant_fusion_attention(key: Tensor, input_layout: str, **arguments: Any) -> tuple[Any, ...]:
    """It has the results of `npu_fusion_attention`, but no dropout, and so no seed or offset."""
    output, peak, total = torch.ops.npujax.npu_quant_fusion_attention(
        key=key, input_layout=input_layout, **arguments
    )
    scores = 0 if is_fake(key) else math.prod(peak.shape) * key.shape[input_layout.upper().index("S")]
    return output, peak, total, output.new_empty(0), 0, 0, scores


def _with_buffers(schema: str) -> None:
    head, _, returns = schema.removeprefix("npu::").rpartition(") ->")
    (name, _, parameters), count = head.partition("("), returns.count("Tensor")
    buffers = f"Tensor? workspace=None, {'' if '*' in parameters else '*,'} Tensor(a!)[] out"
    composite(schema=f"_{name}_get_max_workspace({parameters}) -> Tensor")(workspace)

    @composite(
        schema=f"{name}.out({parameters}, {buffers}) -> ({', '.join(['Tensor(a!)'] * count)})",
        ignores={"workspace": "XLA plans its own scratch memory"},
    )
    def into(out: list[Tensor], **arguments: Any) -> tuple[Tensor, ...]:
        """A buffer is left alone if the op has nothing for it."""
        if len(out) != count:
            raise RuntimeError(f"{name}.out needs {count} tensors in out, but got {len(out)}")
        results = getattr(torch.ops.npu, name).default(**arguments)
        pairs = [(buffer, x) for buffer, x in zip(out, results) if x is not None and x.numel()]
        for buffer, x in pairs:
            if (buffer.shape, buffer.dtype) != (x.shape, x.dtype):
                raise RuntimeError(
                    f"{name}.out: a result of {x.dtype}{list(x.shape)} "
                    f"does not fit a buffer of {buffer.dtype}{list(buffer.shape)}"
                )
        for buffer, x in pairs:
            buffer.copy_(x)
        return tuple(out)


_with_buffers(str(torch.ops.npu.npu_fusion_attention_v3.default._schema))
_with_buffers(LOWERINGS["npu::npu_fusion_attention_grad_v3.default"].schema)
