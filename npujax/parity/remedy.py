"""Searching for a few modules that cure a fault when they are kept in fp32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from npujax.backend.private import tree_map_only
from npujax.parity.measures import is_narrow, widened
from npujax.parity.records import OUT_OF_RANGE, Finding

M = TypeVar("M", bound=nn.Module)

MAX_TRIALS = 16
_CURABLE = (*OUT_OF_RANGE, "underflow", "drift")


def _enter_fp32(module: nn.Module, args: Any, kwargs: Any) -> Any:
    vars(module)["_autocast_outside"] = torch.is_autocast_enabled("npu")
    torch.set_autocast_enabled("npu", False)
    return tree_map_only(Tensor, widened, (args, kwargs))


def _leave_fp32(module: nn.Module, args: Any, output: Any) -> None:
    torch.set_autocast_enabled("npu", vars(module).pop("_autocast_outside"))


def _match_weights(module: nn.Module, args: Any, kwargs: Any) -> Any:
    dtype = next(module.parameters(recurse=False)).dtype
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype is torch.float32 else x, (args, kwargs))


@dataclass(frozen=True)
class Remedy:
    modules: tuple[str, ...]
    """Paths for `get_submodule`. The empty one is the whole model."""
    casts: bool = False
    """Whether `.float()` on those is not enough, since the model does not cast between its parts."""

    def apply(self, model: M) -> M:
        """Change the model in place, and return it."""
        kept = [model.get_submodule(path) for path in self.modules]
        for module in kept:
            module.float()
        if self.casts:
            for module in kept:
                module.register_forward_pre_hook(_enter_fp32, with_kwargs=True)
                module.register_forward_hook(_leave_fp32, always_call=True)
            for module in model.modules():
                if any(is_narrow(p.dtype) for p in module.parameters(recurse=False)):
                    module.register_forward_pre_hook(_match_weights, with_kwargs=True)
        return model


def is_curable(finding: Finding) -> bool:
    return finding.kind in _CURABLE and finding.row is not None


def _within(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def _grown(modules: tuple[str, ...], path: str) -> tuple[str, ...]:
    """With `path` added or, if it is covered already, with the parent of what covers it."""
    path = next((m.rpartition(".")[0] for m in modules if _within(path, m)), path)
    return (*(m for m in modules if not _within(m, path)), path)


def search(
    finding: Finding, callable_paths: set[str], attempt: Callable[[Remedy, int], Finding | None]
) -> Remedy | None:
    """Add the module of each next fault until none is left, then drop those that turn out to be spare.

    `attempt` gives None only for a remedy that has passed the whole comparison. It is also told how many of the
    program's ops have had no fault so far.
    """
    trials = 0

    def grow(modules: tuple[str, ...], path: str) -> tuple[str, ...]:
        modules = _grown(modules, path)
        while modules[-1] and modules[-1] not in callable_paths:
            modules = _grown(modules, modules[-1])
        return modules

    remedy, left = Remedy(grow((), finding.module)), finding
    while (fault := attempt(remedy, left.row.index if left.row else 0)) is not None:
        left = fault
        trials += 1
        stuck = not is_curable(left) or any(_within(left.module, m) for m in remedy.modules)
        if stuck and not remedy.casts:
            remedy = Remedy(remedy.modules, casts=True)
        elif remedy.modules == ("",):
            return None
        elif trials >= MAX_TRIALS:
            remedy = Remedy(("",), casts=True)
        else:
            remedy = Remedy(grow(remedy.modules, remedy.modules[-1] if stuck else left.module), remedy.casts)
    for path in remedy.modules[1:-1][: max(MAX_TRIALS - trials, 0)]:  # The first and the last were needed.
        smaller = Remedy(tuple(m for m in remedy.modules if m != path), remedy.casts)
        if attempt(smaller, 0) is None:
            remedy = smaller
    return remedy
