"""Named tensors, for the releases of torch that still have them (up to 2.12).

torch does not let a tensor with names into a Python kernel. So on the npu the names live on a small subclass,
which turns them into axes. They follow pointwise ops, reductions and transposes, and other ops drop them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from npujax.backend import private
from npujax.backend.private import tree_leaves, tree_map_only

Names = tuple[str | None, ...]


def _attach(tensor: Any, names: Names) -> Tensor:
    if not any(names):
        return tensor
    if tensor.device.type != "npu":
        return tensor.refine_names(*names)
    named = tensor.as_subclass(NamedTensor)
    named._names = names
    return named


def move(to: Callable[..., Tensor], tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to`, for a CPU tensor that may have names."""
    named: Any = tensor
    if type(tensor) is not Tensor or not named.has_names():
        return to(tensor, *args, **kwargs)
    return _attach(to(named.rename(None), *args, **kwargs), named.names)


def _result_names(func: str, source: Any, result: Tensor, dims: Sequence[int]) -> Names:
    names = list(source.names)
    if func in ("t", "transpose", "swapaxes", "swapdims"):
        a, b = dims[:2] or (0, -1)
        names[a], names[b] = names[b], names[a]
    elif func == "permute":
        names = [names[dim] for dim in dims]
    elif result.ndim < source.ndim:
        reduced = {dim % source.ndim for dim in dims}
        names = [name for axis, name in enumerate(names) if axis not in reduced]
    return tuple(names) if len(names) == result.ndim else ()


class NamedTensor(Tensor):
    _names: Names

    @property
    def names(self) -> Names:  # type: ignore[override]
        return self._names

    def has_names(self) -> bool:
        return True

    def rename(self, *names: Any, **renames: str | None) -> Tensor:
        renamed = names or tuple(renames.get(name or "", name) for name in self._names)
        if any(renamed) and len(renamed) != self.ndim:
            raise RuntimeError(f"rename: {len(renamed)} names were given for {self.ndim} dimensions")
        with private.without_subclasses():
            return _attach(self.as_subclass(Tensor), renamed)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        source = next(x for x in tree_leaves(given) if isinstance(x, NamedTensor))
        args, kwargs = tree_map_only(str, lambda s: source.names.index(s) if s in source.names else s, given)
        dims = [x for x in tree_leaves(kwargs.get("dim", args[1:3])) if type(x) is int]

        def named(result: Tensor) -> Tensor:
            kept = isinstance(result, NamedTensor)
            return result if kept else _attach(result, _result_names(func.__name__, source, result, dims))

        with private.without_subclasses():
            return tree_map_only(Tensor, named, func(*args, **kwargs))
