"""The dtypes, sizes and strides of an op's results, and its argument errors: all taken from torch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npujax.backend import private, schema

_STRUCTURED = private.Key.CompositeExplicitAutogradNonFunctional

muted: set[OpOverload] = set()
"""The `out=` ops that do nothing for the moment. Guarded by the stream's lock."""


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def results(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tensors without values, shaped as the op's results would be.

    A structured op's generic kernel makes the very checks that the CPU kernel does, allocates the results,
    and calls the `out=` form, which is muted here. That is more exact than the Python meta functions, and it
    spares a first call their imports, which take seconds.
    """
    with private.below_autograd():
        if private.has_kernel(op, _STRUCTURED) and private.has_kernel(op, private.Key.CPU):
            outs = {variant for variant in schema.variants(op) if schema.out_names(variant)} - muted
            muted.update(outs)
            try:
                return private.call_kernel(op, _STRUCTURED, *args, **kwargs)
            finally:
                muted.difference_update(outs)
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(a.name == "device" for a in op._schema.arguments):
            kwargs["device"] = torch.device("meta")
        kwargs.pop("generator", None)
        return op(*args, **kwargs)


def promoted(operands: Sequence[Any]) -> torch.dtype:
    """torch's type promotion, for any number of tensors and numbers."""

    def join(a: Any, b: Any) -> Any:
        ranks = [min(x.ndim, 1) for x in (a, b) if isinstance(x, Tensor)]
        dtype = torch.result_type(a, b)
        return torch.empty([1] * max(ranks), dtype=dtype, device="meta") if ranks else a + b

    joined = functools.reduce(join, sorted(operands, key=lambda x: -getattr(x, "ndim", -1)))
    return torch.result_type(joined, joined)
