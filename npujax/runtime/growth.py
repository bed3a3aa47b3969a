"""Finding the axes of a graph that grow by one element from each token of a decoding loop to the next.

These are guesses from the graph alone, and never from earlier ones. A wrong guess costs time and changes no value.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from npujax.graph import Graph, Op, Type, substitute
from npujax.lowering import registry
from npujax.lowering.axes import Axis, Link, Shaped, elementwise

Place = tuple[int, int]
"""The number of a value, and one of its axes."""

VIEWS = ("view", "view_all")
MAX_MASK_NODES = 32
_MASK_TESTS = ("aten::all", "aten::sum.dim_IntList")
STARTERS = frozenset(("aten::cat", "update", *_MASK_TESTS))
"""Without one of these ops or a padded input, nothing in a graph grows."""


class Span(NamedTuple):
    """What a view sees of one axis of its storage."""

    start: int
    length: int
    axis: int | None
    """The view's own axis that runs along it."""


def pitches(shape: Sequence[int], order: Sequence[int]) -> dict[int, int]:
    """The stride of each axis of a storage, the outermost first."""
    return {axis: math.prod(shape[inner] for inner in order[i + 1 :]) for i, axis in enumerate(order)}


@functools.lru_cache(maxsize=1024)
def spans(op: Op, offset: int) -> dict[int, Span]:
    """For a `view` or an `update`, the axes of the storage that it neither splits nor merges with another."""
    (*_, order, window), base = op.args, op.operands[0]
    seen = op.operands[1] if op.name == "update" else op.results[0]
    if seen.dtype != base.dtype:
        return {}
    found, steps = {}, [(window.stride[axis], window.shape[axis], axis) for axis in window.axes]
    for axis, pitch in pitches(base.shape, order).items():
        whole = pitch * base.shape[axis]
        inside = offset % pitch + sum(step * (n - 1) for step, n, _ in steps if step < pitch) < pitch
        along = [(step, n, own) for step, n, own in steps if step >= pitch and step % whole]
        (step, n, own), *others = along or [(pitch, 1, None)]
        start = offset % whole // pitch
        if inside and not others and step == pitch and start + n <= base.shape[axis]:
            found[axis] = Span(start, n, own)
    return found


def _view_links(op: Op, offset: int) -> Iterator[Link]:
    """A view's own axis can always be padded, since it then only sees more of its storage."""
    result, free = len(op.operands), set(range(op.results[0].ndim))
    for axis, span in spans(op, offset).items():
        if span.axis is not None and span.length >= op.operands[0].shape[axis] - 1:
            free.remove(span.axis)
            yield Link([Axis(0, axis), Axis(result, span.axis)])
        else:
            yield Link([Axis(0, axis)])
    if op.operands[0].dtype == op.results[0].dtype:
        yield from (Link([Axis(result, axis)]) for axis in free)


def arguments(op: Op, operands: Sequence[Any]) -> dict[str, Any]:
    """An op's arguments under the names that its lowering gives them."""
    names = registry.find(op.name).parameters  # type: ignore[union-attr]
    return {name: substitute(x, operands) for name, x in (*zip(names, op.args), *op.kwargs)}


@functools.lru_cache(maxsize=1024)
def links(op: Op, offset: int | None) -> dict[Axis, Link]:
    """The link of each axis along which the op can be padded."""
    types, entry = op.operands + op.results, registry.find(op.name)
    if (
        op.body is not None
        or any(type_.layout is not None for type_ in types)
        or not all(t.size for t in op.results)
    ):
        return {}
    shaped = [Shaped(slot, type_.shape) for slot, type_ in enumerate(types)]
    operands, results = shaped[: len(op.operands)], tuple(shaped[len(op.operands) :])
    found: Iterable[Link]
    if op.name in VIEWS:
        found = () if offset is None else _view_links(op, offset)
    elif entry is not None and entry.axes is not None:
        found = entry.axes(**arguments(op, operands), out=results if len(results) > 1 else results[0])
    elif op.pointwise and not op.is_random:
        found = elementwise(results, **{str(x.slot): x for x in operands})
    else:
        return {}
    return {axis: link for link in found for axis in link.axes}


def _is_mask(type_: Type) -> bool:
    return type_.dtype == bool and type_.ndim == 2 and type_.shape[0] > 0 and type_.shape[1] > 1


class Growth:
    """The growing axes of a graph, in groups whose lengths move together."""

    def __init__(self, graph: Graph, data: Sequence[Any]) -> None:
        self.graph, self._data = graph, data
        self.groups: list[list[Place]] = []
        self.touched: set[int] = set()  # The positions of the nodes that meet a growing axis.
        self.passing: set[int] = set()  # The values that lose their padding when the graph ends.
        self._seen: set[Place] = set()
        self._turns: dict[int, int] = {}  # For the result of a `cat`, how often it has been appended to.

    @functools.cached_property
    def types(self) -> list[Type]:
        return self.graph.types()

    @functools.cached_property
    def slots(self) -> list[tuple[int, ...]]:
        """For each node, the values that are its operands and results."""
        return [(*args, *results) for _, args, results in self.graph.numbered()]

    @functools.cached_property
    def _uses(self) -> dict[int, list[tuple[int, int]]]:
        uses = defaultdict(list)
        for position, values in enumerate(self.slots):
            for slot, value in enumerate(values):
                uses[value].append((position, slot))
        return uses

    def offset(self, position: int) -> int | None:
        """Where a `view` or an `update` starts, if that is known before the graph runs."""
        op, args = self.graph.nodes[position]
        if op.name in ("view", "update") and args[-1] < len(self._data):
            return self._data[args[-1]]
        return 0 if op.name == "view_all" else None

    def _has_other_readers(self, value: int) -> bool:
        """Padding what a `cat` starts from would also pad those: the positions of a whole prompt, for one."""
        readers = [
            position for position, slot in self._uses[value] if slot < len(self.graph.nodes[position][1])
        ]
        return value not in self._turns and sum(not self._sees_a_part(position) for position in readers) > 1

    def _sees_a_part(self, position: int) -> bool:
        op = self.graph.nodes[position][0]
        return op.name == "view" and 2 * op.results[0].size <= op.operands[0].size

    def _neighbours(self, position: int, axis: Axis) -> list[Place]:
        op, values = self.graph.nodes[position][0], self.slots[position]
        if link := links(op, self.offset(position)).get(axis):
            spared = op.name == "aten::cat" and link.tell and self._has_other_readers(values[0])
            return [(values[slot], own) for slot, own in link.axes if slot or not spared]
        # Of an op that says nothing, assume that it keeps an axis where it is.
        shape = self.types[values[axis.slot]].shape
        back = len(shape) - axis.axis
        alike = [(x, self.types[x]) for x in values if self.types[x].ndim >= back]
        return [(x, t.ndim - back) for x, t in alike if t.shape[-back] == shape[-back] and t.layout is None]

    def _spread(self, seed: Place, accept: Callable[[set[int]], bool] = bool) -> set[int]:
        """Add an axis and all that are tied to it, if the values that have them are accepted. Returns those."""
        if seed in self._seen or self.types[seed[0]].layout is not None:
            return set()
        self._seen.add(seed)
        group, touched = [seed], set()
        for value, axis in group:
            for position, slot in self._uses[value]:
                touched.add(position)
                new = dict.fromkeys(self._neighbours(position, Axis(slot, axis)))
                group += [place for place in new if place not in self._seen]
                self._seen.update(new)
        if not accept(values := {value for value, _ in group}):
            return set()
        self.groups.append(group)
        self.touched |= touched
        return values

    def length(self, place: Place) -> int:
        return self.types[place[0]].shape[place[1]]

    def _prefixes(self, position: int) -> Iterator[tuple[int, Span, Place]]:
        """The axes of a storage of which a view sees only the start."""
        op, offset = self.graph.nodes[position][0], self.offset(position)
        if op.name == "view" and offset is not None:
            for axis, span in spans(op, offset).items():
                if span.axis is not None and not span.start and span.length < op.operands[0].shape[axis]:
                    yield axis, span, (self.slots[position][-1], span.axis)

    def _appended(self, position: int) -> Iterator[Place]:
        """`cache = cat([cache, new])`, of a tensor that was there before the graph or has grown in it."""
        op, args = self.graph.nodes[position]
        first, dim = op.operands[0], op.args[1]
        if len(args) == 2 and first.ndim == op.results[0].ndim and first.shape[dim] > 1 and first.size:
            turn = self._turns.get(args[0], args[0] < len(self._data)) + 1
            if first.shape[dim] + 1 == op.results[0].shape[dim]:
                self._turns[result := self.slots[position][-1]] = turn
                if turn > 1:
                    yield result, dim % first.ndim

    def _filled(self, position: int) -> Iterator[Place]:
        """`cache[:, n] = new`, and then `cache[:, : n + 1]`."""
        op, args = self.graph.nodes[position]
        if args[0] < len(self._data) and (offset := self.offset(position)):
            written = spans(op, offset)
            for user, _ in self._uses[self.slots[position][-1]]:
                for axis, span, place in self._prefixes(user):
                    if written.get(axis) == Span(span.length - 1, 1, None):
                        yield place

    def find(self, known: Sequence[Place]) -> None:
        """`known` are the axes along which inputs are padded already."""
        appended: list[Place] = []
        filled: list[Place] = []
        masks: list[Place] = []
        for position, (op, args) in enumerate(self.graph.nodes):
            if op.name == "aten::cat":
                appended += self._appended(position)
            elif op.name == "update":
                filled += self._filled(position)
            elif op.name in _MASK_TESTS and _is_mask(op.operands[0]):
                masks.append((args[0], 1))
        for seed in (*known, *filled):
            self._spread(seed)
        for seed in appended:
            self._spread(seed, lambda values: not values.isdisjoint(self.graph.outputs))
        # A decoder that is given no mask makes one of ones at each step, and asks whether it hides anything.
        for seed in masks if len(self.graph.nodes) <= MAX_MASK_NODES else ():
            self.passing |= self._spread(seed, lambda values: min(values) >= len(self._data))
        if not (lengths := {self.length(group[0]) + step for group in self.groups for step in (-1, 0, 1)}):
            return
        # Beam search keeps its tokens in rows of their final length, and reads the part that it has filled.
        for position, (op, _) in enumerate(self.graph.nodes):
            if op.name == "view" and op.results[0].dtype.kind == "i":
                for _, span, place in self._prefixes(position):
                    if span.length in lengths:
                        self._spread(place)
