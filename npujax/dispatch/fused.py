"""A fused op's kernels: the one that records it, the one that gives its shapes, and its derivative."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._pytree import tree_leaves

from npujax.backend import private, schema
from npujax.dispatch import symbolic
from npujax.dispatch.calls import evaluate
from npujax.formats.ids import Format
from npujax.graph import Type
from npujax.lowering import checks
from npujax.lowering.ascend.define import Dtypes, Fused, Typed
from npujax.lowering.kernel import tracing
from npujax.lowering.primitives import cast
from npujax.lowering.registry import Lowering
from npujax.precision import Precision, compute_dtype
from npujax.runtime.stream import stream
from npujax.tensor.dtypes import TORCH, to_numpy
from npujax.tensor.storage import storage_of

Arguments = dict[str, Any]
Place = tuple[str, int | None]
"""Where a tensor is among the arguments: a parameter, and an index if that is a list."""

_ALL: Any = range(1 << 31)
"""The lowering rounds its results itself, so to the plan they are all `wide`."""


class Binder:
    """Names the arguments of a call, and fills in those that the dispatcher left out."""

    def __init__(self, op: OpOverload) -> None:
        self.names = [a.name for a in op._schema.arguments]
        self.defaults = schema.defaults(op)
        self._blank = {name: self.defaults.get(name) for name in self.names}

    def __call__(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return {**self._blank, **dict(zip(self.names, args)), **kwargs}


def call(op: OpOverload, arguments: Arguments) -> Any:
    parameters = op._schema.arguments
    args = [arguments[a.name] for a in parameters if not a.kwarg_only]
    return op(*args, **{a.name: arguments[a.name] for a in parameters if a.kwarg_only})


def _unreserved(name: str) -> str:
    """To a lowering, `key` and `out` mean something else."""
    return f"{name}_" if name in ("key", "out") else name


def _frozen(x: Any) -> Any:
    return tuple(map(_frozen, x)) if isinstance(x, list) else x


def _is_set(x: Any, default: Any) -> bool:
    return x.numel() > 0 if isinstance(x, Tensor) else x not in (None, [], default)


def _dtype_of_numbers(numbers: Sequence[Any]) -> torch.dtype:
    return torch.float32 if any(isinstance(n, float | torch.SymFloat) for n in numbers) else torch.int64


def _dtypes(tensors: dict[str, Tensor]) -> tuple[tuple[str, np.dtype], ...]:
    return tuple([(name, to_numpy(x.dtype)) for name, x in tensors.items()])


class Kernels:
    """For an op that mutates nothing."""

    def __init__(self, op: OpOverload, definition: Fused) -> None:
        self.op, self.definition, self.bind = op, definition, Binder(op)
        self.name = op.name() if "." in op.name() else f"{op.name()}.default"
        self.used = [name for name in self.bind.names if self._uses(name)]
        self._runtime = [name for name in self.used if name in definition.runtime]
        self._unimplemented = [n for n in self.bind.names if n not in (*self.used, *definition.ignores)]
        self._returns_list = [isinstance(r.type, torch.ListType) for r in op._schema.returns]

    def _uses(self, name: str) -> bool:
        return self.definition.parameter_for(name) is not None

    def results(self, arguments: Arguments, dtypes: Dtypes) -> Sequence[Typed | None]:
        return self.definition.results(arguments, dtypes)

    def _arguments(self, args: Sequence[Any], kwargs: Arguments) -> tuple[Arguments, dict[str, Tensor]]:
        """Those that the function uses, and the first tensor of each."""
        given = self.bind(args, kwargs)
        for name in self._unimplemented:
            if _is_set(given[name], self.bind.defaults.get(name)):
                raise NotImplementedError(f"{self.definition.name}: npujax does not implement {name}")
        used = {name: given[name] for name in self.used}
        firsts = ((name, x[0] if type(x) is list and x else x) for name, x in used.items())
        return used, {name: x for name, x in firsts if isinstance(x, Tensor)}

    def nested(self, flat: Sequence[Any]) -> Any:
        """The results as the schema has them. If it has several lists, they are equally long."""
        lists, rest = sum(self._returns_list), iter(flat)
        length = lists and (len(flat) - len(self._returns_list) + lists) // lists
        nested = [[next(rest) for _ in range(length)] if many else next(rest) for many in self._returns_list]
        return nested[0] if len(nested) == 1 else tuple(nested)

    def _lowered(self, *operands: Any, dtypes: Any, formats: Any, key: Any = None) -> list[Any]:
        arguments, given = (
            {**dict(zip(self.used, operands)), "rng": key, "formats": dict(formats)},
            dict(dtypes),
        )
        if np.float64 not in given.values():
            for name in self._runtime:
                if getattr(arguments[name], "dtype", None) == np.float64:
                    arguments[name] = arguments[name].astype(np.float32)
        return [x and cast(x.array, np.dtype(x.dtype)) for x in self.results(arguments, given)]

    def lowering(self) -> Lowering:
        def fn(*args: Any, **kwargs: Any) -> Any:
            return self._lowered(*args, **kwargs)

        kind, definition = inspect.Parameter, self.definition
        keywords = ["dtypes", "formats", *["key"] * ("rng" in definition.parameters)]
        fn.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [kind(_unreserved(name), kind.POSITIONAL_ONLY) for name in self.used]
            + [kind(name, kind.KEYWORD_ONLY) for name in keywords]
        )
        keep = tuple(map(_unreserved, definition.keep + definition.runtime))
        return Lowering(
            fn, definition.precision, keep=keep, runtime=definition.runtime, meta=False, wide=_ALL
        )

    def record(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        used, tensors = self._arguments(args, kwargs)
        asked = tensors if "formats" in self.definition.parameters else {}
        formats = tuple((name, storage_of(x).format) for name, x in asked.items() if not x.is_cpu)
        for name in self._runtime:
            x = used[name]
            x = torch.tensor(x, dtype=_dtype_of_numbers(x), device="cpu") if type(x) is list else x
            used[name] = x.to(f"npu:{stream.index}") if isinstance(x, Tensor) and x.is_cpu else x
        for name in self.definition.static:
            used[name] = None if used[name] is None else _frozen(used[name].tolist())
        return self.nested(
            evaluate(self.name, tuple(used.values()), {"dtypes": _dtypes(tensors), "formats": formats})
        )

    def _abstract(self, size: symbolic.Resolver, name: str, x: Any) -> Any:
        """An argument as the lowering would get it, with a `Type` for each array."""
        if isinstance(x, Tensor):
            kept = self.definition.precision is Precision.EXACT or name in (
                *self.definition.keep,
                *self._runtime,
            )
            dtype = to_numpy(x.dtype)
            return Type(tuple(map(size, x.shape)), dtype if kept else compute_dtype(dtype))
        if x is not None and name in self._runtime:
            shape, numbers = ((len(x),), x) if type(x) is list else ((), [x])
            return Type(shape, to_numpy(torch.bool if type(x) is bool else _dtype_of_numbers(numbers)))
        if type(x) is list:
            return tuple(self._abstract(size, name, item) for item in x)
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return size(x) if isinstance(x, torch.SymInt) else float(x)
        return to_numpy(x) if type(x) is torch.dtype else x

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (Ops live as long as the process.)
    def _result_types(
        self, arguments: tuple[Any, ...], dtypes: tuple[tuple[str, np.dtype], ...]
    ) -> list[Any]:
        def array(x: Any) -> Any:
            return (
                jnp.zeros(x.shape, x.dtype)
                if type(x) is Type
                else tuple(map(array, x))
                if type(x) is tuple
                else x
            )

        def body() -> list[Any]:
            formats = [(name, Format.ND) for name, _ in dtypes]
            return self._lowered(*array(arguments), dtypes=dtypes, formats=formats, key=jax.random.key(0))

        with tracing(), checks.collecting():
            return jax.eval_shape(body)

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        used, tensors = self._arguments(args, kwargs)
        if any(used[name] is not None for name in self.definition.static):
            raise DataDependentOutputException(self.op)

        def trace(size: symbolic.Resolver) -> list[Any]:
            return self._result_types(
                tuple(self._abstract(size, *item) for item in used.items()), _dtypes(tensors)
            )

        sizes = [n for x in _tensors(used).values() for n in x.shape]
        sizes += tree_leaves([x for name, x in used.items() if name not in self._runtime])
        types = symbolic.infer(sizes, trace)
        return self.nested([x and torch.empty(x[0], dtype=TORCH[x[1]], device="meta") for x in types])


class GradientKernels(Kernels):
    """For the derivative of a fused op, which takes the cotangents and then that op's own arguments."""

    PARAMETERS = "Tensor[] cotangents, int[] of_results, int[] to_parameters, int[] to_items"

    def _uses(self, name: str) -> bool:
        return self.bind.names.index(name) < 4 or super()._uses(name)

    def results(self, arguments: Arguments, dtypes: Dtypes) -> Sequence[Typed | None]:
        places = zip(arguments["to_parameters"], arguments["to_items"])
        return self.definition.gradients(
            arguments,
            {name: dtype for name, dtype in dtypes.items() if name != "cotangents"},
            dict(zip(arguments["of_results"], arguments["cotangents"])),
            [(self.bind.names[4 + parameter], None if item < 0 else item) for parameter, item in places],
        )


def _tensors(arguments: Arguments) -> dict[Place, Tensor]:
    found: dict[Place, Any] = {}
    for name, x in arguments.items():
        found.update({(name, i): item for i, item in enumerate(x)} if type(x) is list else {(name, None): x})
    return {place: x for place, x in found.items() if isinstance(x, Tensor)}


def _replaced(arguments: Arguments, places: Sequence[Place], tensors: Sequence[Tensor | None]) -> Arguments:
    arguments = {name: x.copy() if type(x) is list else x for name, x in arguments.items()}
    for (name, index), tensor in zip(places, tensors):
        if index is None:
            arguments[name] = tensor
        else:
            arguments[name][index] = tensor
    return arguments


def autograd_kernel(kernels: Kernels, derivative: OpOverload | None) -> Callable[..., Any]:
    """Only the inputs are saved. The derivative recomputes the rest, which XLA shares within one program."""
    op, definition = kernels.op, kernels.definition

    def forward(ctx: Any, arguments: Arguments, places: list[Place], *tensors: Tensor) -> tuple[Any, ...]:
        with private.below_autograd():
            results = tree_leaves(call(op, _replaced(arguments, places, tensors)))
        ctx.arguments, ctx.places = arguments, places
        ctx.set_materialize_grads(False)
        if derivative is not None:
            ctx.save_for_backward(*tensors)
        if isinstance(definition.grad, tuple):
            ctx.mark_non_differentiable(
                *(x for i, x in enumerate(results) if i not in definition.grad and x is not None)
            )
        return tuple(results)

    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if derivative is None:
            raise NotImplementedError(f"{op.name()} has no derivative")
        given = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        needed = zip(ctx.places, ctx.needs_input_grad[2:])
        wanted = [place for place, need in needed if need and given and place[0] in kernels.used]
        request = {
            "cotangents": list(given.values()),
            "of_results": list(given),
            "to_parameters": [kernels.bind.names.index(name) for name, _ in wanted],
            "to_items": [-1 if index is None else index for _, index in wanted],
        }
        arguments = _replaced(ctx.arguments, ctx.places, ctx.saved_tensors)
        gradients = dict(zip(wanted, call(derivative, {**request, **arguments}))) if wanted else {}
        return None, None, *map(gradients.get, ctx.places)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op._opname.title().replace("_", ""), (torch.autograd.Function,), methods)

    @private.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            arguments = kernels.bind(args, kwargs)
            tensors = _tensors(arguments)
            if any(x.requires_grad for x in tensors.values()):
                places = list(tensors)
                blank = _replaced(arguments, places, [None] * len(places))
                return kernels.nested(function.apply(blank, places, *tensors.values()))
        with private.below_autograd():
            return op(*args, **kwargs)

    return kernel
