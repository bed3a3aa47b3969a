"""Result sizes from `jax.eval_shape`, for inputs whose sizes torch.compile may have left symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from jax import export
from torch import SymInt

Size = int | SymInt
Resolver = Callable[[Size], Any]
"""Maps one of torch's sizes to one of JAX's."""

_SCOPE = export.SymbolicScope()
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": torch.sym_max, "min": torch.sym_min}


def _example(size: Size) -> int:
    """The size in the call that is being compiled, which is not specialised on."""
    return int(size) if not isinstance(size, SymInt) or size.node.hint is None else int(size.node.hint)


def infer(sizes: Iterable[Size], trace: Callable[[Resolver], list[Any]]) -> list[Any]:
    """The (shape, dtype) of each of `trace`'s abstract results, or None.

    A size stays symbolic if JAX can trace with a symbol in its place. The others are specialised.
    """
    examples = trace(_example)
    groups: dict[int, list[Size]] = {}
    for size in sizes:
        if isinstance(size, SymInt):
            groups.setdefault(_example(size), []).append(size)
    free: dict[int, Any] = {}
    results = examples

    def evaluate(results: list[Any], values: dict[str, Size]) -> list[Any]:
        def size(n: Any) -> Size:  # JAX prints a symbolic size as a formula in the symbols named below.
            return (
                eval(str(n).replace("^", "**"), {**_FUNCTIONS, **values}) if export.is_symbolic_dim(n) else n
            )

        return [None if x is None else (tuple(map(size, x.shape)), x.dtype) for x in results]

    for example, group in groups.items():
        attempt = {**free, example: export.symbolic_shape(f"n{example} + 2", scope=_SCOPE)[0]}
        try:
            traced = trace(lambda n: attempt.get(_example(n), _example(n)) if isinstance(n, SymInt) else n)  # noqa: B023
            agrees = evaluate(traced, {f"n{n}": n - 2 for n in attempt}) == evaluate(examples, {})
        except Exception:  # Whatever it is, the examples have traced, so the symbol is the cause.
            agrees = False
        if agrees:
            free, results = attempt, traced
        for size in group:
            bool(size == (group[0] if agrees else example))  # Asking makes Dynamo check it on each call.
    return evaluate(results, {f"n{example}": groups[example][0] - 2 for example in free})
