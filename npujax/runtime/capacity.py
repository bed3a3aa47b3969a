"""Giving each growing axis a fixed capacity, so that the steps of a decoding loop are all the same graph.

The true length becomes a run-time argument. Padding holds anything at all, NaN included, until an op is about to
combine it with real elements: it is then filled with what changes nothing.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npujax.graph import Builder, Graph, Op, Ref, Type, primitive, scalar
from npujax.graph.window import Shape, window
from npujax.lowering import registry
from npujax.lowering.axes import Axis, Fill, Link
from npujax.precision import Policy
from npujax.runtime import xla
from npujax.runtime.growth import STARTERS, VIEWS, Growth, links, pitches

MIN_CAPACITY = 128
CHEAP = 4 << 20
"""The least capacity is lower where it would make an array take more than this many bytes."""
NEAR = 2
"""Lengths that are this close, such as those of the tokens and of their cache, outgrow a capacity together."""
MIN_GAP = 8
"""Fewer nodes than this, between two that need the true length, are not worth a program of their own."""

_NUMBER = scalar(0).type
_primitive = functools.lru_cache(maxsize=1024)(primitive)


@dataclass(frozen=True)
class Padded:
    """The value of a tensor that has room to grow along `axes`."""

    array: Any
    shape: Shape
    axes: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.array)[tuple(map(slice, self.shape))], dtype, copy=copy)


def fitted(x: Any, shape: Shape, device: Any) -> Any:
    """An input as an array of this shape. It is copied only when it starts to grow or outgrows its capacity."""
    array = x.array if type(x) is Padded else x
    if getattr(array, "shape", ()) == shape:
        return array
    real = np.asarray(x)
    room = np.zeros(shape, real.dtype)
    room[tuple(map(slice, real.shape))] = real
    return xla.put(room, device)


class Roomy(NamedTuple):
    graph: Graph
    numbers: list[int]
    """Its further inputs: lengths and offsets."""
    cuts: tuple[int, ...]
    """These set apart the nodes that need the true length, so that only they are compiled at each step."""
    outputs: list[tuple[Shape, tuple[int, ...]]]
    """The true shape of each, and its padded axes."""
    passing: list[int]
    """The positions of the outputs that do not keep their padding."""

    def results(self, arrays: Sequence[Any], device: Any) -> list[Any]:
        found = list(arrays)
        for i, (shape, axes) in enumerate(self.outputs):
            if axes and not isinstance(found[i], Exception):
                padded = Padded(found[i], shape, axes)
                found[i] = fitted(padded, shape, device) if i in self.passing else padded
        return found


def _capacities(growth: Growth) -> dict[int, dict[int, int]]:
    longest = [max(map(growth.length, group)) for group in growth.groups]
    found: dict[int, dict[int, int]] = defaultdict(dict)
    for group, length in zip(growth.groups, longest):
        stride = max(growth.types[place[0]].nbytes // growth.length(place) for place in group)
        cheap = min(MIN_CAPACITY, CHEAP // max(stride, 1))
        needed = max(other for other in longest if other <= length + NEAR)
        capacity = max(1 << (needed - 1).bit_length(), 1 << cheap.bit_length() >> 1)
        for value, axis in group:
            found[value][axis] = capacity
    return found


@functools.lru_cache(maxsize=1024)
def _resized(op: Op, types: tuple[Type, ...], static: frozenset[str], told: bool) -> Op:
    """The op on operands and results of these types."""
    operands, results = types[: len(op.operands)], types[len(op.operands) :]
    args, kwargs, policy, shape = op.args, op.kwargs, op.policy, results[0].shape
    if static:
        names = registry.find(op.name).parameters  # type: ignore[union-attr]
        restated = [x._replace(shape=shape) if isinstance(x, Type) else shape[0] for x in args]
        args = tuple(new if name in static else old for name, old, new in zip(names, args, restated))
    if told:
        operands, kwargs = (*operands, _NUMBER), (*kwargs, ("filled", Ref(len(operands))))
        policy = policy._replace(operands=(*policy.operands, ())) if isinstance(policy, Policy) else policy
    return op.replace(operands=operands, results=results, args=args, kwargs=kwargs, policy=policy)


@functools.lru_cache(maxsize=1024)
def _moved_view(op: Op, offset: int, base: Type, result: Type) -> tuple[Op | None, Op, int | None]:
    """A view of a padded storage: the op that lengthens that if the view runs past it, the view, its offset."""
    *_, order, old = op.args
    before, after = pitches(op.operands[0].shape, order), pitches(base.shape, order)

    def moved(distance: int) -> int:
        total = 0
        for axis in order:
            if op.operands[0].shape[axis] > 1:
                count, distance = divmod(distance, before[axis])
                total += count * after[axis]
        return total

    stride, offset, longer = tuple(map(moved, old.stride)), moved(offset), None
    reach = sum(step * (n - 1) for step, n in zip(stride, result.shape))
    if offset + reach >= base.size:
        longer = primitive("resize", [base], Type((base.size + reach,), base.dtype), order)
        base, order = longer.results[0], (0,)
    place = window(result.shape, stride, offset, base.size)
    if place.frame == place.box:
        return longer, primitive("view_all", [base], result, order, place), None
    return longer, primitive("view", [base, _NUMBER], result, order, place), offset


class _Padder:
    def __init__(self, growth: Growth) -> None:
        self._growth, self._capacity = growth, _capacities(growth)
        self._types = list(growth.types)
        for value, axes in self._capacity.items():
            shape = tuple(axes.get(axis, n) for axis, n in enumerate(self._types[value].shape))
            self._types[value] = self._types[value]._replace(shape=shape)
        self._builder = Builder(self._types[: len(growth.graph.inputs)])
        self._numbers: list[int] = []
        self._exact: list[int] = []

    def _number(self, number: int) -> int:
        """A further input. It goes by a negative number until their count is known."""
        self._numbers.append(number)
        return -len(self._numbers)

    def _adjusted(self, name: str, x: int, length: int, *static: Any) -> int:
        type_ = self._builder.types[x]
        return self._builder.emit(
            _primitive(name, (type_, _NUMBER), type_, *static), [x, self._number(length)]
        )[0]

    def _cropped(self, op: Op, args: list[int], values: Sequence[int]) -> Sequence[int]:
        builder, first = self._builder, len(self._builder.nodes)
        args = [
            builder.unary("crop", x, t) if v in self._capacity else x
            for x, t, v in zip(args, op.operands, values)
        ]
        made = zip(builder.emit(op, args), values[len(args) :])
        results = [builder.unary("pad", x, self._types[v]) if v in self._capacity else x for x, v in made]
        # A `cat` that only starts the padding meets it from the next step on, so it needs no program of its own.
        if (
            op.name != "aten::cat"
            or values[0] >= len(self._growth.graph.inputs)
            or len(builder.nodes) > first + 2
        ):
            self._exact += range(first, len(builder.nodes))
        return results

    def _view(self, op: Op, base: int, offset: int, result: Type) -> Sequence[int]:
        longer, view, moved = _moved_view(op, offset, self._builder.types[base], result)
        if longer is not None:
            (base,) = self._builder.emit(longer, [base])
        return self._builder.emit(view, [base] if moved is None else [base, self._number(moved)])

    def _padded(self, op: Op, args: list[int], values: Sequence[int], found: list[Link]) -> Sequence[int]:
        told = []
        for link in found:
            # A check or an overflow flag must find nothing in the padding that it does not find in the data.
            if fill := link.fill or (op.has_effects and link.indices is None and Fill.LAST):
                for slot, axis in link.axes:
                    if slot < len(args):
                        args[slot] = self._adjusted(
                            "fill_padding", args[slot], op.operands[slot].shape[axis], axis, fill
                        )
            slot, axis = link.axes[0]
            length = self._growth.length((values[slot], axis))
            if link.indices is not None:
                index, capacity = link.indices.slot, self._capacity[values[slot]][axis]
                args[index] = self._adjusted("confine", args[index], length, capacity, link.wraps)
            if link.tell:
                told.append(self._number(length))
        static = frozenset(link.static for link in found if link.static)
        types = tuple(self._types[value] for value in values)
        return self._builder.emit(_resized(op, types, static, bool(told)), args + told)

    def _agree(self, link: Link, values: Sequence[int]) -> bool:
        return len({self._capacity.get(values[slot], {}).get(axis) for slot, axis in link.axes}) == 1

    def _node(self, position: int, op: Op, args: list[int]) -> Sequence[int]:
        values, offset = self._growth.slots[position], self._growth.offset(position)
        axes = [
            Axis(slot, axis) for slot, x in enumerate(values) for axis in sorted(self._capacity.get(x, ()))
        ]
        known = links(op, offset)
        if not all(axis in known and self._agree(known[axis], values) for axis in axes):
            return self._cropped(op, args, values)
        if op.name in VIEWS:
            return self._view(op, args[0], offset or 0, self._types[values[-1]])
        return self._padded(op, args, values, [known[axis] for axis in axes if axis == known[axis].axes[0]])

    def run(self) -> Roomy:
        graph, builder, touched = self._growth.graph, self._builder, self._growth.touched
        renamed = list(range(len(graph.inputs)))
        for position, (op, args) in enumerate(graph.nodes):
            operands = [renamed[arg] for arg in args]
            renamed += (
                self._node(position, op, operands) if position in touched else builder.emit(op, operands)
            )
        given, further = len(graph.inputs), len(self._numbers)
        final = [*range(given), *range(given + further, further + len(builder.types))]
        final += reversed(range(given, given + further))
        nodes = tuple([(op, tuple([final[arg] for arg in args])) for op, args in builder.nodes])
        roomy = Graph(
            builder.inputs + (_NUMBER,) * further, nodes, tuple(final[renamed[x]] for x in graph.outputs)
        )
        gaps = [(a + 1, b) for a, b in itertools.pairwise([-1, *self._exact, len(nodes)]) if b - a > MIN_GAP]
        cuts = tuple(edge for gap in gaps for edge in gap if 0 < edge < len(nodes))
        outputs = [
            (self._growth.types[x].shape, tuple(sorted(self._capacity.get(x, ())))) for x in graph.outputs
        ]
        passing = [i for i, x in enumerate(graph.outputs) if x in self._growth.passing]
        return Roomy(roomy, self._numbers, cuts, outputs, passing)


def give_room(graph: Graph, data: Sequence[Any]) -> Roomy | None:
    """The graph with its growing axes padded, if it has any."""
    known = [(i, axis) for i, x in enumerate(data) if type(x) is Padded for axis in x.axes]
    if not known and STARTERS.isdisjoint([op.name for op, _ in graph.nodes]):
        return None
    growth = Growth(graph, data)
    growth.find(known)
    return _Padder(growth).run() if growth.groups else None
