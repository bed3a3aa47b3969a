"""The functions that torch's dispatcher calls. Importing this module registers them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

import npujax.ops  # noqa: F401  (fills the route tables)
from npujax.backend import bootstrap, private, schema
from npujax.checks import refusals
from npujax.dispatch import infer, mutation, routes
from npujax.dispatch.calls import as_tensors, evaluate
from npujax.dispatch.fallback import run_on_cpu
from npujax.dispatch.signature import operator
from npujax.npu import devices
from npujax.patches import late_patches
from npujax.runtime.stream import stream

Body = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_ACCUMULATE_IN_OUT = ("sum", "nansum", "prod", "cumsum", "cumprod", "mean")
"""Ops for which the dtype of `out` is the default of `dtype=`."""
_RANGES = ("arange", "range", "linspace", "logspace")
"""Ops that fill an `out` of any shape, if it has the right number of elements."""
_FILLS = ("fill_", "zero_", "masked_fill_", "index_fill_", "index_put_", "_index_put_impl_")
"""The in-place ops that torch allows on an expanded tensor."""


_GATHERS = ("gather", "index_select", "take", "masked_select", "index")
_SCATTERS = ("put", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce")
_NO_OVERLAP = ("cat", "kthvalue", *_GATHERS, *_SCATTERS)
"""The ops whose target may not even be another of their arguments."""
_NO_CAST = (*_GATHERS, *_SCATTERS, "amax", "amin", "aminmax", "sort", "topk", "kthvalue", "cummax", "cummin")
"""The ops whose first `out` must have the dtype of their input."""


def _tensors(args: tuple[Any, ...]) -> list[Tensor]:
    return [x for arg in args for x in (arg if type(arg) is list else [arg]) if isinstance(x, Tensor)]


def _functional(op: OpOverload) -> Body:
    if (handler := routes.HANDLERS.get(op)) is not None:

        def handled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Autocast and tensor subclasses have had their say on this op, and have none on its pieces.
            with private.without_autocast(), private.without_subclasses():
                return handler(op, *args, **kwargs)

        return handled
    return functools.partial(evaluate, op)


def _with_defaults(op: OpOverload, functional: OpOverload) -> Body:
    """The dispatcher leaves out arguments that have their default, and the two ops' defaults may differ."""
    compute, ours, theirs = _functional(functional), schema.defaults(op), schema.defaults(functional)
    if all(name in theirs and theirs[name] == default for name, default in ours.items()):
        return compute
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only]
    return lambda args, kwargs: compute((*args, *(ours[name] for name in positional[len(args) :])), kwargs)


def _in_place(op: OpOverload, functional: OpOverload) -> Body:
    compute, name, fills = _with_defaults(op, functional), op.name(), op._opname in _FILLS
    pointwise = torch.Tag.pointwise in functional.tags

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = args[0]
        if not fills:
            mutation.check_writable(name, target)
        if pointwise:
            mutation.check_overlap(name, target, args[1:])
        elif functional._opname in _SCATTERS:
            mutation.check_overlap(name, target, args[1:], allow_same=False)
        mutation.store(name, [target], [compute(args, kwargs)], resizing=False)
        return target

    return body


def _out(op: OpOverload, functional: OpOverload) -> Body:
    compute, name, outs = _with_defaults(op, functional), op.name(), schema.out_names(op)
    pointwise = torch.Tag.pointwise in functional.tags
    parameters = [a.name for a in functional._schema.arguments]
    typed_by_out = "dtype" in parameters and ("device" in parameters or op._opname in _ACCUMULATE_IN_OUT)

    base, known = functional._opname, operator(functional)

    def check(target: Tensor, inputs: list[Tensor]) -> None:
        mutation.check_writable(name, target)
        if pointwise:
            mutation.check_overlap(name, target, inputs)
        elif base in _NO_OVERLAP:
            mutation.check_overlap(name, target, inputs[base in _SCATTERS :], allow_same=False)

    def prepare(inputs: list[Tensor], target: Tensor, result: Any) -> None:
        check(target, inputs)  # Again, since resizing may have made it overlap.
        if known is not None:
            mutation.recast_out(known, target, result, inputs)

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [kwargs.pop(out) for out in outs]
        if op not in infer.muted:
            targets, inputs = given[0] if isinstance(given[0], list) else given, _tensors(args)
            for target in targets:
                check(target, inputs)
            typed = targets if base == "aminmax" else targets[:1]
            if base in _NO_CAST and any(target.dtype != inputs[0].dtype for target in typed):
                raise RuntimeError(f"{name}: expected out to be {inputs[0].dtype}, like the input")
            if typed_by_out and kwargs.get("dtype") is None:
                kwargs["dtype"] = targets[0].dtype
            results = compute(args, kwargs)
            if base in _RANGES and (results := as_tensors(results)).numel() == targets[0].numel():
                results = results.view(targets[0].shape)
            results = results if type(results) in (tuple, list) else [results]
            mutation.store(
                name, targets, results, resizing=True, before_write=functools.partial(prepare, inputs)
            )
        return None if not op._schema.returns else given[0] if len(given) == 1 else tuple(given)

    return body


def _body(op: OpOverload) -> Body:
    if op in routes.routed_ops():
        return _functional(op)
    functional = schema.functional_of(op)
    if functional is None or (
        isinstance(op._schema.arguments[0].type, torch.ListType) and not schema.out_names(op)
    ):
        return functools.partial(run_on_cpu, op)
    return (_out if schema.out_names(op) else _in_place)(op, functional)


def _device_of(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The npu that a call runs on. Only copies and `*_like` factories may involve two."""
    device = kwargs.get("device")
    if device is not None and device.type == "npu":
        return devices.index_of(device)
    on_npu = [x for x in _tensors((*args, *kwargs.values())) if x.device.type == "npu"]
    first = on_npu[0].device if on_npu else None
    for x in on_npu:
        if x.device != first and op._opname != "copy_":
            raise RuntimeError(
                f"{op.name()}: Expected all tensors to be on the same device, but found at least two devices, "
                f"{first} and {x.device}!"
            )
    return devices.index_of(first)


@functools.cache
def kernel_for(op: OpOverload) -> Callable[..., Any]:
    body: Body | None = None
    alone = devices.device_count() == 1

    @private.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal body
        with stream.lock if alone else stream.on(_device_of(op, args, kwargs)):
            if body is None:
                body = _body(op)
            stream.depth += 1
            try:
                results = as_tensors(body(args, kwargs))
            finally:
                stream.depth -= 1
            stream.step()
        return results

    return kernel


def _checked_split(op: OpOverload, self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For an op that the chip takes whole and torch splits: ask the chip, then let torch go on."""
    refusals.check(op.name(), {"self": self})
    return private.call_kernel(op, private.Key.CompositeImplicitAutograd, self, *args, **kwargs)


def _register() -> None:
    """By name, since the catch-all kernel would get these ops only after torch's generic ones split them."""
    libraries = functools.cache(bootstrap.library)
    routed = routes.routed_ops()
    derived = {variant for op in routed for variant in schema.variants(op) if not schema.is_implicit(variant)}
    for op in routed | derived:
        if op.name().removeprefix("aten::") not in bootstrap.ENTRANCES:
            libraries(op.namespace).impl(op, kernel_for(op), "PrivateUse1")
    for name in (
        "as_strided",
        "view",
        "_reshape_alias",
        "unfold",
        "view_as_real",
        "view_as_complex",
        "is_set_to",
    ):
        op = getattr(torch.ops.aten, name).default
        libraries("aten").impl(op, private.metadata_kernel(op), "PrivateUse1")
    for op in (torch.ops.aten.repeat_interleave.self_int, torch.ops.aten.repeat_interleave.self_Tensor):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            libraries("aten").impl(op, functools.partial(_checked_split, op), key)


_register()
late_patches.install()
