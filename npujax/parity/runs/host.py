"""Running a program that was written for the npu and half precision on the CPU, in fp32."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npujax.backend.private import OpOverload, OpOverloadPacket, tree_map, tree_map_only
from npujax.formats.rules import default_format
from npujax.parity.measures import is_narrow, widened
from npujax.parity.shadowing.calls import Call, on_npu, tensors_in
from npujax.tensor import formats


def _for_host(x: Any) -> Any:
    if isinstance(x, Tensor):
        return widened(x.cpu() if on_npu(x) else x)
    if isinstance(x, torch.dtype):
        return torch.float32 if is_narrow(x) else x
    return "cpu" if isinstance(x, str | torch.device) and re.fullmatch(r"npu(:\d+)?", str(x)) else x


def _fused_overload(func: Any) -> OpOverload | None:
    if isinstance(func, OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    return func if isinstance(func, OpOverload) and func.namespace in ("npu", "atb") else None


def _on_device(func: Any, overload: OpOverload, args: Any, kwargs: Any) -> Any:
    """Ascend's fused ops have no CPU kernel. The caller has chosen the `ideal` chip for them."""
    moved = tree_map_only(Tensor, lambda x: x.to("npu"), (args, kwargs))
    results = func(*moved[0], **moved[1])
    for target, changed in zip(Call(overload, args, kwargs).targets, Call(overload, *moved).targets):
        target.copy_(changed)
    return tree_map_only(Tensor, lambda x: widened(x.cpu()), results)


class OnHost(TorchFunctionMode):
    """Turns each mention of the npu into the CPU, and of a half dtype into fp32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.device or name in ("__get__", "__set__", "view"):
            return func(*args, **kwargs)
        if func is formats.get_npu_format:
            return default_format(args[0].ndim)
        if func is formats.npu_format_cast_ and isinstance(args[1], Tensor):
            return args[0].copy_(args[1])
        if name in ("npu_format_cast", "npu_format_cast_"):
            return args[0]
        if any(_for_host(x) is not x for x in _flat(args, kwargs)):
            args, kwargs = tree_map(_for_host, (args, kwargs))
        if (overload := _fused_overload(func)) is not None and tensors_in((args, kwargs)):
            return _on_device(func, overload, args, kwargs)
        return args[0].float() if name in ("half", "bfloat16") else func(*args, **kwargs)


def _flat(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list | tuple) else [arg])]
