"""Defining the `torch.ops.npu` ops: those of `npujax.lowering.ascend`, and composites of other ops."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from npujax.backend import bootstrap, private
from npujax.dispatch import routes
from npujax.dispatch.fused import Binder, GradientKernels, Kernels, autograd_kernel, call
from npujax.lowering.ascend.define import FUSED, Fused
from npujax.lowering.registry import LOWERINGS

F = TypeVar("F", bound=Callable[..., Any])

_ALIAS = re.compile(r"(?<=Tensor)\(\w+!?\)")


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return bootstrap.library(namespace, "FRAGMENT")


def _define(schema: str) -> OpOverload:
    head, _, rest = " ".join(schema.split()).partition("(")
    namespace, _, name = head.rpartition("::")
    _library(namespace or "npu").define(f"{name}({rest}")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "npu"), packet), overload or "default")


def _implement(op: OpOverload, key: str, kernel: Callable[..., Any]) -> None:
    _library(op.namespace).impl(op, kernel, key)


def composite(schema: str) -> Callable[[F], F]:
    """Define an op by other torch ops. The function gets all arguments, by name if it has `**`."""

    def decorate(fn: F) -> F:
        op = _define(schema)
        bind, by_name = Binder(op), inspect.getfullargspec(fn).varkw is not None

        @private.hidden_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            given = bind(args, kwargs)
            return fn(**given) if by_name else fn(*given.values())

        _implement(op, "CompositeImplicitAutograd", kernel)
        return fn

    return decorate


def _private_schema(definition: Fused, suffix: str, returns: str, prefix: str = "") -> str:
    """The schema of a helper op that takes the same arguments, and writes to none."""
    parameters = definition.schema.rpartition("->")[0].partition("(")[2]
    name = definition.name.replace(".", "_").strip("_")
    return f"npujax::{name}_{suffix}({prefix}{_ALIAS.sub('', parameters)} -> {returns}"


def _on_the_cpu(name: str, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{name} runs on npu tensors only, but got tensors on the CPU")


def _register(kernels: Kernels, derivative: OpOverload | None) -> None:
    LOWERINGS[kernels.name] = kernels.lowering()
    routes.HANDLERS[kernels.op] = kernels.record
    _implement(kernels.op, "Meta", kernels.fake)
    _implement(kernels.op, "CPU", functools.partial(_on_the_cpu, kernels.definition.name))
    _implement(kernels.op, "Autograd", autograd_kernel(kernels, derivative))


def _define_pure(definition: Fused, schema: str) -> OpOverload:
    op, derivative = _define(schema), None
    if definition.grad:
        assert "rng" not in definition.parameters, f"the derivative of {op} would draw other numbers"
        derivative = _define(
            _private_schema(definition, "vjp", "Tensor[]", f"{GradientKernels.PARAMETERS}, ")
        )
        _register(GradientKernels(derivative, dataclasses.replace(definition, grad=False)), None)
    _register(Kernels(op, definition), derivative)
    return op


def _write(
    op: OpOverload, targets: Sequence[tuple[Any, Tensor | None]], values: Sequence[Tensor | None]
) -> None:
    """All are checked first, so that a refused call changes nothing."""
    if len(targets) != len(values):
        raise RuntimeError(f"{op.name()}: expected {len(values)} tensors to write to, but got {len(targets)}")
    writes = [(a, x, value) for (a, x), value in zip(targets, values) if x is not None and value is not None]
    for a, x, value in writes:
        if (
            x.device != value.device
            or (x.shape != value.shape and not a.is_out)
            or not torch.can_cast(value.dtype, x.dtype)
        ):
            raise RuntimeError(
                f"{op.name()}: cannot write {value.dtype}{list(value.shape)} to {a.name}, "
                f"which is {x.dtype}{list(x.shape)} on {x.device}"
            )
    for _, x, value in writes:
        if value.shape != (0,):  # That stands for a result which was not asked for.
            (x if x.shape == value.shape else x.resize_(value.shape)).copy_(value)


def _define_mutating(schema: str, pure: OpOverload, differentiable: bool) -> None:
    """The pure op and then `copy_`, which autograd and torch.compile know how to treat."""
    op = _define(schema)
    bind, defaults, returns = Binder(op), Binder(pure).defaults, op._schema.returns
    written = [a for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    by_alias = {frozenset(a.alias_info.before_set): a.name for a in written if a.alias_info}
    a_list = by_alias.get(frozenset())  # torch does not show the alias of a list's items.
    sources = [
        by_alias.get(frozenset(r.alias_info.before_set), a_list) if r.alias_info else None for r in returns
    ]

    @private.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = bind(args, kwargs)
        with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
            inputs = {**defaults, **given}
            if torch.is_grad_enabled():  # The derivative needs the values that are about to be overwritten.
                inputs |= {a.name: tree_map_only(Tensor, Tensor.clone, given[a.name]) for a in written}
            values = iter(tree_leaves(call(pure, inputs)))
            targets = {a.name: iter(tree_leaves(given[a.name])) for a in written}
            results = [
                given[source]
                if source and isinstance(r.type, torch.ListType)
                else next(targets[source] if source else values)
                for r, source in zip(returns, sources)
            ]
            _write(op, [(a, x) for a in written for x in tree_leaves(given[a.name])], list(values))
        return tuple(results) if len(results) > 1 else results[0] if results else None

    _implement(op, "CompositeImplicitAutograd", kernel)


for _definition in FUSED:
    _schema, _forms = _definition.schema, _definition.forms
    if "!" in _schema:
        _schema, _forms = _private_schema(_definition, "pure", "Tensor?[]"), (_schema, *_forms)
    _pure = _define_pure(_definition, _schema)
    for _form in _forms:
        _define_mutating(_form, _pure, bool(_definition.grad))
routes.lowered_ops.cache_clear()
