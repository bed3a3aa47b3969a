"""One op as a JAX function. It is traced once, when the op is first called, and reused by every graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from npujax.graph import Op, Type, substitute
from npujax.lowering import checks, registry, splitmix
from npujax.lowering.primitives import cast
from npujax.lowering.summation import summing_by_axis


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


def _abstract(types: Sequence[Type]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in types]


def _call(op: Op, operands: Sequence[Array]) -> Any:
    entry = registry.find(op.name)
    assert entry is not None, f"{op.name} has no lowering"
    kwargs = {name: substitute(template, operands) for name, template in op.kwargs}
    if "key" in entry.keywords:
        kwargs["key"] = splitmix.key_at(*kwargs["key"])
    if "out" in entry.keywords:
        kwargs["out"] = op.results if len(op.results) > 1 else op.results[0]
    return entry.fn(*substitute(op.args, operands), **kwargs)


def _conform(op: Op, result: Any, type_: Type) -> Array:
    if result is None or not type_.size:
        return jnp.zeros(type_.shape, type_.dtype)
    result = jnp.asarray(result)
    assert result.size == type_.size, f"the lowering of {op.name} gave {result.shape}, not {type_.shape}"
    return cast(result, type_.dtype).reshape(type_.shape)


class Kernel:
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
            if split := summing_by_axis(self.apply.trace(*_abstract(op.operands))):
                self.apply = jax.jit(split, inline=True)


def kernel(op: Op) -> Kernel:
    return _kernel(op.replace(may_fail=False, may_overflow=False) if op.has_effects else op)


_kernel = functools.lru_cache(maxsize=4096)(Kernel)


def traced_results(op: Op) -> Any:
    """The types of what the op's lowering returns, in the same tuple or list if it returns one."""
    with tracing(), checks.collecting():
        shapes = jax.eval_shape(lambda *operands: _call(op, operands), *_abstract(op.operands))
    return jax.tree.map(lambda shape: Type(shape.shape, shape.dtype), shapes)
