"""Every way in which an op writes to its arguments. Each is a pure op, and then a checked write."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.backend import schema
from npujax.backend.private import OpOverload, tree_leaves, tree_map_only
from npujax.config import settings
from npujax.dispatch import routes
from npujax.dispatch.plan import Result
from npujax.dispatch.signature import Operator, mixed_devices, operator
from npujax.formats import rules
from npujax.formats.ids import INTERNAL, layout_of
from npujax.lowering.registry import Target
from npujax.runtime.recorder import recorder
from npujax.tensor import formats
from npujax.tensor.geometry import Geometry, contiguous, geometry_of, memory_order
from npujax.tensor.storage import read, storage_of, type_of, write
from npujax.tensor.writes import check_overlap, check_writable, resize

Body = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def _recast_out(op: Operator, target: Tensor, result: Result | Tensor, inputs: Sequence[Tensor]) -> None:
    """Ascend's aclop kernels convert `out` to the format that they would have given a new tensor."""
    storage, current = storage_of(target), settings.current()
    operands = [formats.operand(x) for x in inputs if not x.is_cpu]
    if storage.format in INTERNAL:  # That alone sends the op to aclop.
        current = dataclasses.replace(current, jit_compile=True)
    wanted = rules.requested_format(
        op.base, type_of(_geometry(result)), operands, current, pointwise=op.pointwise
    )
    if (
        wanted is None
        or layout_of(wanted) is layout_of(storage.format)
        or geometry_of(target) != storage.geometry
    ):
        return
    format_ = rules.allocated_format(
        op.name, wanted, tuple(target.shape), allow_internal=current.allow_internal_format
    )
    if layout_of(format_) is not layout_of(storage.format) and any(x is target for x in inputs):
        raise RuntimeError(
            f"{op.name}: can not cast out from {storage.format} to {format_}, since it is also an input"
        )
    storage.recast(storage.geometry, format_)


def _cpp_name(dtype: torch.dtype) -> str:
    """`Float`, `Long`: what torch's own messages say, which tests match."""
    return torch.empty(0, dtype=dtype, device="meta").type().rpartition(".")[2].removesuffix("Tensor")


def _geometry(result: Result | Tensor) -> Geometry:
    return result.geometry if isinstance(result, Result) else geometry_of(result)


def store(
    op: str,
    targets: Sequence[Tensor],
    results: Sequence[Result | Tensor],
    *,
    resizing: bool,
    any_dtype: bool = False,
    before_write: Callable[[Tensor, Result | Tensor], None] | None = None,
) -> None:
    """Write each result to its target. All are checked first, so that a refused call changes nothing."""
    for target, result in zip(targets, results, strict=True):
        dtype, shape, _ = _geometry(result)
        if not hasattr(target.untyped_storage(), "_npujax") and target.device.type != "npu":
            raise mixed_devices(op, "out" if resizing else "self", target)
        if not (dtype is target.dtype or any_dtype or torch.can_cast(dtype, target.dtype)):
            raise RuntimeError(
                f"{op}: result type {_cpp_name(dtype)} can't be cast to the desired output type "
                f"{_cpp_name(target.dtype)}"
            )
        if shape != target.shape and not resizing:
            raise RuntimeError(
                f"{op}: output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}"
            )
    values = [result.value if isinstance(result, Result) else read(result) for result in results]
    for target, result, value in zip(targets, results, values):
        geometry = _geometry(result)
        if geometry[1] != target.shape:
            if target.numel():
                warnings.warn(
                    f"An output with one or more elements was resized since it had shape {list(target.shape)}, "
                    f"which does not match the required output shape {list(geometry[1])}.",
                    stacklevel=1,
                )
            dense = memory_order(geometry) is not None
            resize(target, (target.dtype, *geometry[1:]) if dense else contiguous(target.dtype, geometry[1]))
        if before_write is not None:
            before_write(target, result)
        write(target, value)


def derived(op: OpOverload, functional: OpOverload, compute: Body) -> Body:
    """An in-place or `out=` op, from the body of the one whose results it writes."""
    rule = getattr(routes.ROUTES.get(functional), "target", Target.USUAL)
    ours, theirs = schema.defaults(op), schema.defaults(functional)
    if any(name not in theirs or theirs[name] != default for name, default in ours.items()):
        # The dispatcher leaves out the arguments that have their defaults, and these two ops' differ.
        def filled(args: tuple[Any, ...], kwargs: dict[str, Any], compute: Body = compute) -> Any:
            return compute((*args, *(ours[name] for name in schema.positional(op)[len(args) :])), kwargs)

        compute = filled
    return (_out if schema.out_names(op) else _in_place)(op, functional, compute, rule)


def _in_place(op: OpOverload, functional: OpOverload, compute: Body, rule: Target) -> Body:
    name, pointwise = op.name(), torch.Tag.pointwise in functional.tags
    may_repeat, apart = Target.MAY_REPEAT in rule, Target.APART in rule
    may_be_on_cpu = Target.MAY_BE_ON_CPU in rule

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = args[0]
        if may_be_on_cpu and target.is_cpu:
            return target.copy_(compute(args, kwargs))
        if not may_repeat:
            check_writable(name, target)
        if pointwise or apart:
            check_overlap(name, target, args[1:], allow_same=pointwise)
        store(name, [target], [compute(args, kwargs)], resizing=False)
        return target

    return body


def _out(op: OpOverload, functional: OpOverload, compute: Body, rule: Target) -> Body:
    name, outs, known = op.name(), schema.out_names(op), operator(functional)
    pointwise, parameters = torch.Tag.pointwise in functional.tags, schema.names(functional)
    typed_by_out = "dtype" in parameters and ("device" in parameters or Target.GIVES_DTYPE in rule)
    # An op that also comes in place may be given its own input as `out`.
    first_other = not pointwise and not all(map(schema.out_names, schema.variants(functional)))

    def check(target: Tensor, inputs: list[Tensor]) -> None:
        check_writable(name, target)
        if pointwise or Target.APART in rule:
            check_overlap(name, target, inputs[first_other:], allow_same=pointwise)

    def prepare(inputs: list[Tensor], target: Tensor, result: Any) -> None:
        check(target, inputs)  # Again, since resizing may have made it overlap.
        if known is not None:
            _recast_out(known, target, result, inputs)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Tensor]) -> None:
        inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        for target in targets:
            check(target, inputs)
        if typed_by_out and kwargs.get("dtype") is None:
            kwargs["dtype"] = targets[0].dtype
        results = compute(args, kwargs)
        results = list(results) if type(results) in (tuple, list) else [results]
        if Target.ANY_SHAPE in rule and (flat := results[0].tensor()).numel() == targets[0].numel():
            results = [flat.view(targets[0].shape)]
        for out, target, (dtype, *_) in zip(outs, targets, map(_geometry, results)):
            if Target.EXACT_DTYPE in rule and out != "indices" and target.dtype != dtype:
                raise RuntimeError(f"{name}: expected {out} to be {dtype}, but got {target.dtype}")
        before_write, any_dtype = functools.partial(prepare, inputs), Target.ANY_DTYPE in rule
        store(name, targets, results, resizing=True, any_dtype=any_dtype, before_write=before_write)

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [kwargs.pop(out) for out in outs]
        if op not in recorder.context.muted:
            run(args, kwargs, given[0] if isinstance(given[0], list) else given)
        return None if not op._schema.returns else given[0] if len(given) == 1 else tuple(given)

    return body


def overwrite(target: Tensor, value: Tensor) -> Tensor:
    """A write made of torch's own ops, which autograd and torch.compile know how to treat."""
    return (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


def _overwrite_all(
    op: OpOverload, targets: list[tuple[str, Tensor | None]], values: list[Tensor | None]
) -> None:
    """All are checked first, so that a refused call changes nothing."""
    if len(targets) != len(values):
        raise RuntimeError(f"{op.name()}: expected {len(values)} tensors to write to, but got {len(targets)}")
    writes = [(name, x, new) for (name, x), new in zip(targets, values) if x is not None and new is not None]
    for name, x, new in writes:
        fits = x.shape == new.shape or name in schema.out_names(op)
        if not (fits and x.device == new.device and torch.can_cast(new.dtype, x.dtype)):
            raise RuntimeError(
                f"{op.name()}: cannot write {new.dtype}{list(new.shape)} to {name}, "
                f"which is {x.dtype}{list(x.shape)} on {x.device}"
            )
    for _, x, new in writes:
        if new.shape != (0,):  # That stands for a result which was not asked for.
            overwrite(x, new)


def above_autograd(op: OpOverload, pure: OpOverload, differentiable: bool) -> Callable[..., Any]:
    """The kernel of a mutating op of our own, of which autograd knows nothing."""
    defaults, returns, written = schema.defaults(pure), op._schema.returns, schema.written(op)
    aliases = {a.name: a.alias_info for a in op._schema.arguments if a.alias_info}
    by_alias = {frozenset(aliases[name].before_set): name for name in written}
    a_list = by_alias.get(frozenset())  # torch does not show the alias of a list's items.
    sources = [
        by_alias.get(frozenset(r.alias_info.before_set), a_list) if r.alias_info else None for r in returns
    ]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = schema.bind(op, args, kwargs)
        with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
            inputs = {**defaults, **given}
            if torch.is_grad_enabled():  # The derivative needs the values that are about to be overwritten.
                inputs |= {name: tree_map_only(Tensor, Tensor.clone, given[name]) for name in written}
            values = iter(tree_leaves(schema.call(pure, inputs)))
            targets = {name: iter(tree_leaves(given[name])) for name in written}
            results = [
                given[source]
                if source and isinstance(r.type, torch.ListType)
                else next(targets[source] if source else values)
                for r, source in zip(returns, sources)
            ]
            _overwrite_all(
                op, [(name, x) for name in written for x in tree_leaves(given[name])], list(values)
            )
        return tuple(results) if len(results) > 1 else results[0] if results else None

    return kernel
