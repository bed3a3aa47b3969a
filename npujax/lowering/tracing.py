"""One op as a JAX function. It is traced once, when the op is first called, and reused by every graph."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from npujax.graph import Op, Type, substitute
from npujax.lowering import by_name, checks, registry, splitmix
from npujax.lowering.primitives import cast
from npujax.lowering.registry import Dtypes, Lowering, Typed
from npujax.precision import FLOAT32, Precision, is_float, is_half


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The JAX options that lowerings are written for, whatever the user's are."""
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes enough objects to set off full collections, which take 0.3 s each with torch imported."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _abstract(types: Sequence[Type]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in types]


def _call(op: Op, operands: Sequence[Array]) -> Any:
    entry = registry.find(op.name)
    assert entry is not None, f"{op.name} has no lowering"
    kwargs = {name: substitute(template, operands) for name, template in op.kwargs}
    kwargs |= {name: dict(kwargs[name]) for name in ("dtypes", "formats") if name in kwargs}
    if "rng" in kwargs:
        kwargs["rng"] = splitmix.key_at(*kwargs["rng"])
    if entry.schema:
        return by_name.apply(entry, kwargs)
    if "out" in entry.keywords:
        kwargs["out"] = op.results if len(op.results) > 1 else op.results[0]
    return entry.fn(*substitute(op.args, operands), **kwargs)


def _conform(op: Op, result: Any, type_: Type) -> Array:
    if result is None or not type_.size:
        return jnp.zeros(type_.shape, type_.dtype)
    result = jnp.asarray(result.array if isinstance(result, Typed) else result)
    assert result.size == type_.size, f"the lowering of {op.name} gave {result.shape}, not {type_.shape}"
    return cast(result, type_.dtype).reshape(type_.shape)


class Traced:
    """Maps operands to the results, and to one flag for each of `checks`."""

    def __init__(self, op: Op) -> None:
        self.checks: tuple[checks.Check, ...] = ()

        def body(*operands: Array) -> tuple[list[Array], list[checks.Flag]]:
            with checks.collecting() as collected:
                needed = not op.results or any(type_.size for type_ in op.results)
                results = _call(op, operands) if needed else None
            if not isinstance(results, tuple | list):
                results = [results] * len(op.results)
            assert len(results) == len(op.results), f"the lowering of {op.name} gave {len(results)} results"
            self.checks = tuple(check for check, _ in collected)
            return [_conform(op, *pair) for pair in zip(results, op.results)], [flag for _, flag in collected]

        self.apply = jax.jit(body, inline=True)
        with tracing():
            self.jaxpr = self.apply.trace(*_abstract(op.operands)).jaxpr


def traced(op: Op) -> Traced:
    return _traced(op.replace(may_fail=False, may_overflow=False) if op.has_effects else op)


_traced = functools.lru_cache(maxsize=4096)(Traced)


def types_of(
    entry: Lowering, dtypes: Dtypes, results: Callable[..., Any], operands: Sequence[Type] = ()
) -> Any:
    """The types that a lowering's results are rounded to, in the same tuple or list if it returns one."""
    first = next(filter(is_float, dtypes.values()), FLOAT32)
    narrow = first if is_half(first) and entry.precision is not Precision.EXACT else FLOAT32
    found = []

    def type_of(position: int, x: Any) -> Type:
        if isinstance(x, Typed):
            return Type(x.array.shape, np.dtype(x.dtype))
        x = jnp.asarray(x)
        return Type(x.shape, narrow if x.dtype == FLOAT32 and position not in entry.wide else x.dtype)

    def body(*arrays: Array) -> None:
        leaves, structure = jax.tree.flatten(results(*arrays), is_leaf=lambda x: x is None)
        found.append(
            jax.tree.unflatten(
                structure, (None if x is None else type_of(i, x) for i, x in enumerate(leaves))
            )
        )

    with tracing(), checks.collecting():
        jax.eval_shape(body, *_abstract(operands))
    return found[0]


def result_types(entry: Lowering, dtypes: Dtypes, op: Op) -> Any:
    return types_of(entry, dtypes, lambda *operands: _call(op, operands), op.operands)
