"""One op call as the dispatcher shows it, and the same call made on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.backend import private, schema
from npujax.backend.private import OpOverload, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from npujax.config import chips, settings
from npujax.parity.measures import is_narrow
from npujax.runtime.recorder import recorder

_NO_VALUES = (
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "set_", "_unsafe_view", "record_stream"),
    *("quantize_per_tensor", "quantize_per_channel"),  # Their results are wrappers, which have no storage.
)
_PRIVATE_SCRATCH = (
    *("log_sigmoid_backward", "_ctc_loss_backward", "_embedding_bag_backward"),
    *("_embedding_bag_dense_backward", "_embedding_bag_per_sample_weights_backward"),
)
"""These read what their forward op left for them, which is each device's own affair."""
_UNDECLARED_WRITES = {"native_batch_norm": ("running_mean", "running_var")}


def on_npu(x: Tensor) -> bool:
    return x.device.type == "npu"


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def ideal() -> settings.Change:
    return settings.Change(chip=chips.IDEAL, fallback="allow")


@functools.cache
def written_parameters(op: OpOverload) -> tuple[str, ...]:
    return (*schema.written(op), *_UNDECLARED_WRITES.get(op._opname, ()))


@functools.cache
def _computes(op: OpOverload) -> bool:
    if op.is_view or torch.Tag.inplace_view in op.tags or op._opname in _NO_VALUES or "c10d" in op.namespace:
        return False
    return bool(written_parameters(op)) or any("Tensor" in str(r.type) for r in op._schema.returns)


@functools.cache
def _is_split(op: OpOverload) -> bool:
    is_composite = private.is_dispatched(op) and schema.is_implicit(op)
    return is_composite and not private.has_kernel(op, private.Key.PrivateUse1)


class Call:
    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name: str = op._opname
        self.leaves, self._structure = tree_flatten((args, kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, Tensor)]
        self.given = {**dict(zip(schema.names(op), args)), **kwargs}
        self.targets = tensors_in([self.given.get(name) for name in written_parameters(op)])

    def __call__(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def written(self, returned: Any) -> list[Tensor]:
        """The tensors that the call returned or changed."""
        returned = tensors_in(returned)
        return returned + [x for x in self.targets if all(x is not y for y in returned)]

    @property
    def is_transfer(self) -> bool:
        """Whether it reads a value to the host, or uploads one as it is."""
        if self.name == "_to_copy":
            source, device = self.args[0], self.kwargs.get("device") or self.args[0].device
            same = self.kwargs.get("dtype") in (None, source.dtype)
            return device.type != "npu" or (same and not on_npu(source))
        return self.name == "_local_scalar_dense" or (self.name == "copy_" and not on_npu(self.args[0]))

    @property
    def computes_on_npu(self) -> bool:
        if not _computes(self.op) or recorder.capturing or self.is_transfer:
            return False
        if any(x.layout is not torch.strided or _is_wrapper(x) for x in self.tensors):
            return False
        device = self.kwargs.get("device")
        return any(map(on_npu, self.tensors)) if device is None else device.type == "npu"

    def _again(self, values: Sequence[Tensor], convert: Callable[[Any], Any]) -> list[Tensor]:
        changed = {id(x) for x in self.targets}
        given = iter([v.clone() if id(x) in changed else v for x, v in zip(self.tensors, values)])
        leaves = [convert(next(given) if isinstance(x, Tensor) else x) for x in self.leaves]
        call = Call(self.op, *tree_unflatten(leaves, self._structure))
        return call.written(call())

    def on_cpu(self, values: Sequence[Tensor], *, widen: bool = True) -> list[Tensor]:
        """What torch's CPU kernel writes, given these stand-ins for `tensors`."""
        if self.op.namespace in ("npu", "atb", "npujax") or self.name in _PRIVATE_SCRATCH:
            raise NotImplementedError(self.name)
        return self._again(values, lambda x: _for_cpu(_wide(x) if widen else x))

    def on_ideal(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The reference for an op that the CPU lacks."""
        with ideal():
            placed = [v.to(x.device) for x, v in zip(self.tensors, values)]
            return tree_map_only(Tensor, Tensor.cpu, self._again(placed, _wide))


def _is_wrapper(x: Tensor) -> bool:
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _wide(x: Any) -> Any:
    return torch.float32 if isinstance(x, torch.dtype) and is_narrow(x) else x


def _for_cpu(x: Any) -> Any:
    return torch.device("cpu") if isinstance(x, torch.device) else x


class Interceptor(private.TorchDispatchMode):
    """Sees the same ops in inference mode, where torch would hand over its composites unsplit."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_split(op):
            with self:
                return private.call_kernel(op, private.Key.CompositeImplicitAutograd, *args, **(kwargs or {}))
        return self.intercept(Call(op, args, kwargs or {}))

    def intercept(self, call: Call) -> Any:
        raise NotImplementedError
