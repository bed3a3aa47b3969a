"""Types, ops and graphs: immutable, hashable, and ignorant of both torch and JAX."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Any = None
    """The internal format that the value is stored in, or None. `shape` is logical either way."""
    host: bool = False
    """A Python number, which reaches the program as a run-time argument."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def to(self, dtype: Any) -> Type:
        return Type(self.shape, np.dtype(dtype), self.layout)


@dataclass(frozen=True)
class Ref:
    """Stands for an operand among an op's static arguments."""

    index: int


def substitute(template: Any, operands: Sequence[Any]) -> Any:
    if type(template) is Ref:
        return operands[template.index]
    if type(template) is tuple:
        return tuple(substitute(item, operands) for item in template)
    return template


@dataclass(frozen=True, eq=False)
class Op:
    """A pure function with all but its operands' values fixed.

    Equal ops are one object (see `interned`), so hashing a graph costs a pointer per node.
    """

    name: str
    operands: tuple[Type, ...]
    results: tuple[Type, ...]
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    pointwise: bool = False
    policy: Hashable = None
    """Where the op widens and rounds. The precision pass spells it out and clears it."""
    may_fail: bool = False
    """It checks its data, so it runs even if nobody reads its results."""
    may_overflow: bool = False
    """It can set the overflow flag, with the same consequence."""
    body: Graph | None = None
    """The definition of a captured op, such as a compiled graph."""

    @property
    def is_random(self) -> bool:
        return any(name == "rng" for name, _ in self.kwargs)

    def interned(self) -> Op:
        # By repr, since 1, 1.0 and True are equal but are different arguments, and NaN is not equal to NaN.
        static = repr((self.args, self.kwargs))
        traits = (self.pointwise, self.policy, self.may_fail, self.may_overflow, self.body)
        return _OPS.setdefault((self.name, self.operands, self.results, static, traits), self)

    def replace(self, **changes: Any) -> Op:
        return dataclasses.replace(self, **changes).interned()

    @functools.cached_property
    def digest(self) -> bytes:
        """Equal for equal ops, also in another process."""
        return hashlib.sha256(repr(self).encode()).digest()

    @property
    def has_effects(self) -> bool:
        return self.may_fail or self.may_overflow


_OPS: weakref.WeakValueDictionary[Hashable, Op] = weakref.WeakValueDictionary()


def primitive(name: str, operands: Iterable[Type], result: Type, *static: Any, **traits: Any) -> Op:
    """One of our own ops: one result, and operands ahead of the static arguments."""
    types = tuple(operands)
    return Op(name, types, (result,), (*map(Ref, range(len(types))), *static), **traits).interned()


class Graph(NamedTuple):
    """A program in SSA form. Values are numbered in order: the inputs, then each node's results."""

    inputs: tuple[Type, ...]
    nodes: tuple[tuple[Op, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def types(self) -> list[Type]:
        return [*self.inputs, *(result for op, _ in self.nodes for result in op.results)]

    def numbered(self) -> Iterable[tuple[Op, tuple[int, ...], range]]:
        """Each node with the numbers of its results."""
        first = len(self.inputs)
        for op, args in self.nodes:
            yield op, args, range(first, first + len(op.results))
            first += len(op.results)


class Builder:
    def __init__(self, inputs: Iterable[Type]) -> None:
        self.inputs = tuple(inputs)
        self.types = list(self.inputs)
        self.nodes: list[tuple[Op, tuple[int, ...]]] = []
        self.producers: dict[int, tuple[Op, tuple[int, ...]]] = {}

    def emit(self, op: Op, args: Iterable[int]) -> Sequence[int]:
        node = (op, tuple(args))
        results = range(len(self.types), len(self.types) + len(op.results))
        self.nodes.append(node)
        self.types += op.results
        self.producers.update(dict.fromkeys(results, node))
        return results

    def unary(self, name: str, x: int, result: Type, *static: Any, **traits: Any) -> int:
        return self.emit(primitive(name, [self.types[x]], result, *static, **traits), [x])[0]

    def finish(self, outputs: Iterable[int]) -> Graph:
        return Graph(self.inputs, tuple(self.nodes), tuple(outputs))
