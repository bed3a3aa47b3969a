"""The user's program, and the private copies of it that each run gets."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from npujax.backend import private
from npujax.formats.ids import INTERNAL, Format
from npujax.parity.measures import is_inexact, widened
from npujax.parity.shadowing.calls import on_npu
from npujax.tensor import formats

GRADIENT = "gradient of "
_RANKS = {Format.NCHW: (4,), Format.NHWC: (4,), Format.NCDHW: (5,), Format.ND: range(2, 9)}


def named(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested containers and dataclasses, each with its path."""
    if isinstance(tree, Mapping):
        children = [(f"[{key!r}]", x) for key, x in tree.items()]
    elif isinstance(tree, list | tuple):
        children = [(f"[{i}]", x) for i, x in enumerate(tree)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type | nn.Module):
        children = [(f".{f.name}", getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    else:
        yield name, tree
        return
    for step, child in children:
        yield from named(child, name + step)


def _global_names(code: types.CodeType) -> set[str]:
    nested = [_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return set(code.co_names).union(*nested)


def _captured(fn: Any) -> dict[str, Any]:
    """The tensors, modules, optimizers and generators that a function names without being given them."""
    if not isinstance(fn, types.FunctionType):
        return {}
    found = {name: fn.__globals__.get(name) for name in sorted(_global_names(fn.__code__))}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        found[name] = cell.cell_contents if cell != types.CellType() else None
    kinds = Tensor | nn.Module | torch.optim.Optimizer | torch.Generator
    return {name: x for name, x in found.items() if isinstance(x, kinds)}


def _rebound(fn: Any, captured: dict[str, Any]) -> Any:
    if not captured:
        return fn
    free = fn.__code__.co_freevars
    cells = [types.CellType(captured[n]) if n in captured else c for n, c in zip(free, fn.__closure__ or ())]
    replaced = {name: x for name, x in captured.items() if name not in free}
    scope = fn.__globals__ | replaced if replaced else fn.__globals__
    twin = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, tuple(cells))
    twin.__kwdefaults__ = fn.__kwdefaults__
    return twin


def _fits(x: Tensor, format_: Format) -> bool:
    return x.is_floating_point() and (
        format_ is Format.ND or x.ndim in _RANKS[INTERNAL.get(format_, format_)]
    )


class _Placing(TorchFunctionMode):
    """Makes `deepcopy` build each tensor straight where it belongs, wherever in an object it hides."""

    def __init__(self, place: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._place = place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self._place(args[0].detach()).requires_grad_(args[0].requires_grad)
        if func is Tensor.clone:  # How a Parameter copies its data.
            return self._place(args[0])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Program:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool = False
    dtype: torch.dtype | None = None
    """What all floating-point tensors are cast to."""
    format: Format | None = None
    """What the inputs of a fitting rank are stored in."""
    prepare: Callable[[nn.Module], object] | None = None
    """Applied to the copy of the model."""

    def _place(self, device: str, x: Tensor) -> Tensor:
        source = x.cpu()
        if self.dtype is not None and x.is_floating_point():
            source = source.to(self.dtype)
        if device == "cpu":
            source = widened(source)
            return source.clone() if source is x else source
        placed = source.to(x.device if on_npu(x) else "npu")
        return formats.npu_format_cast(placed, formats.get_npu_format(x)) if on_npu(x) else placed

    def instance(self, device: str) -> Instance:
        parts = (self.fn, _captured(self.fn), self.args, self.kwargs)
        try:
            with torch.inference_mode(False), _Placing(functools.partial(self._place, device)):
                fn, captured, args, kwargs = copy.deepcopy(parts)
        except (TypeError, copy.Error) as error:
            error.add_note(
                "npujax.compare runs the program on deep copies, so that the originals stay as they are"
            )
            raise
        made = Instance(_rebound(fn, captured), captured, args, kwargs, self.grad)
        if self.format is not None:
            fitting = [x for x in made.inputs.values() if _fits(x, self.format)]
            if not fitting:
                raise ValueError(f"no floating-point input has a rank that {self.format} can hold")
            for x in fitting if device == "npu" else ():
                formats.npu_format_cast_(x, self.format)
        if self.prepare is not None and device == "npu":
            self.prepare(made.roots[""])
        return made


class Instance:
    """A copy of the program on one device, to be run once."""

    def __init__(self, fn: Any, captured: dict[str, Any], args: Any, kwargs: Any, grad: bool) -> None:
        self._fn, self._args, self._kwargs, self._grad = fn, args, kwargs, grad
        owner = getattr(fn, "func", fn)
        owner = getattr(owner, "__self__", owner)
        leaves = {"model": owner, **captured, **dict(named(args, "args")), **dict(named(kwargs, "kwargs"))}
        self.inputs = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
        modules = {name: x for name, x in leaves.items() if isinstance(x, nn.Module)}
        self.roots = {"": modules.popitem()[1]} if len(modules) == 1 else modules
        self._is_inference = isinstance(owner, nn.Module) and not grad

    def _state(self) -> dict[str, Tensor]:
        found = dict(self.inputs)
        for prefix, root in self.roots.items():
            found |= {**dict(root.named_parameters(prefix)), **dict(root.named_buffers(prefix))}
        return found

    def run(self) -> dict[str, Tensor]:
        """The outputs, the tensors that the program changed, and with `grad` the gradients, by name."""
        args, kwargs, state = self._args, self._kwargs, self._state()
        versions = {name: x._version for name, x in state.items()}
        with torch.set_grad_enabled(self._grad or (torch.is_grad_enabled() and not self._is_inference)):
            if self._grad:
                args, kwargs = self._differentiable_arguments()
            outputs = dict(named(self._fn(*args, **kwargs), "output"))
            gradients = _gradients(outputs, state) if self._grad else {}
        results = {name: x for name, leaf in outputs.items() if (x := _as_tensor(leaf)) is not None}
        changed = {f"{name} afterwards": x for name, x in state.items() if x._version != versions[name]}
        return results | changed | gradients

    def _differentiable_arguments(self) -> Any:
        """Those that ask for a gradient or else all floats, as copies that the program may write to."""
        inputs = list(self.inputs.values())
        wanted = [x for x in inputs if x.requires_grad] or [x for x in inputs if is_inexact(x.dtype)]
        memo = {id(x): x for _, x in named((self._args, self._kwargs), "")}
        with private.unobserved():
            memo |= {id(x): x.requires_grad_().clone() for x in wanted}
        return copy.deepcopy((self._args, self._kwargs), memo)


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, bool | int | float | complex | np.number | np.ndarray):
        array = np.array(leaf)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return None


def _cotangent(output: Tensor, source: torch.Generator) -> Tensor:
    """Ones for a loss. Otherwise random multiples of 1/32, which are the same in every dtype."""
    with private.unobserved():
        steps = torch.randint(-32, 33, output.shape, generator=source) if output.ndim else torch.tensor(32)
        return (steps / 32).to(output.dtype).to(output.device)


def _gradients(outputs: dict[str, Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    roots = [x for x in outputs.values() if isinstance(x, Tensor) and x.requires_grad]
    leaves = {name: x for name, x in state.items() if x.requires_grad}
    if not roots or not leaves:
        raise ValueError("npujax.compare: grad=True, but no output depends on a tensor that has a gradient")
    source = torch.Generator().manual_seed(0)
    torch.autograd.backward(roots, [_cotangent(x, source) for x in roots])
    return {
        GRADIENT + name: torch.zeros(x.shape, dtype=x.dtype) if x.grad is None else x.grad
        for name, x in leaves.items()
    }
