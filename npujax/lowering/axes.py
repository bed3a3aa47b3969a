"""How an op treats its axes: what `runtime/capacity.py` has to know in order to run it on padded arrays.

A lowering's `axes=` is a function that takes the lowering's arguments by name, with a `Shaped` for each tensor,
and `out`. It gives the op's links. An op that meets padding along any other axis runs on a cropped copy.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Axis(NamedTuple):
    slot: int
    """An op's operands are numbered first, and then its results."""
    axis: int


@dataclass(frozen=True)
class Shaped:
    slot: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, axis: int) -> Axis:
        return Axis(self.slot, axis % self.ndim)


class Fill(enum.Enum):
    """What padding has to hold, so that combining it with the real elements changes nothing."""

    ZERO = enum.auto()
    LOWEST = enum.auto()
    LAST = enum.auto()  # Copies of the last real element.


class Link(NamedTuple):
    """Axes that can be padded, provided that all are, and to the same length."""

    axes: Sequence[Axis]
    fill: Fill | None = None
    """Without one, padding holds anything at all."""
    tell: bool = False
    """The lowering needs the true length of the first axis, as `filled`."""
    static: str = ""
    """A parameter that states the length, as a number or within a `Type`."""
    indices: Shaped | None = None
    """An operand that holds positions along the first axis."""
    wraps: bool = False
    """Whether negative positions count from the end."""


Rule = Callable[..., Iterable[Link]]


def broadcast(tensors: Iterable[Shaped], out: Shaped, skipped: int = 0) -> Iterator[Link]:
    """The links among tensors that broadcast to all but the last `skipped` axes of `out`."""
    tensors = list(tensors)
    for axis in range(-1, skipped - out.ndim - 1, -1):
        same = [x[axis] for x in tensors if x.ndim >= -axis and x.shape[axis] == out.shape[axis - skipped]]
        yield Link([out[axis - skipped], *same])


def elementwise(out: Shaped | tuple[Shaped, ...], **arguments: Any) -> Iterator[Link]:
    first, *others = out if isinstance(out, tuple) else [out]
    return broadcast([*others, *(x for x in arguments.values() if isinstance(x, Shaped))], first)


def sized_by(parameter: str) -> Rule:
    """For an op that makes a tensor out of numbers alone."""
    return lambda out, **_: [Link([out[axis]], static=parameter) for axis in range(out.ndim)]


def labelled(*, tell: str = "", **labels: str) -> Rule:
    """Letters for the last axes of each tensor, as in `einsum`, and `_` for one that cannot be padded.

    A letter that `out` lacks is summed over. The lowering is told the length of the letter `tell`.
    """

    def links(**arguments: Any) -> Iterator[Link]:
        found: dict[str, list[tuple[Axis, int]]] = defaultdict(list)
        for name, letters in labels.items():
            if isinstance(x := arguments[name], Shaped):
                for axis in range(-min(x.ndim, len(letters)), 0):
                    found[letters[axis]].append((x[axis], x.shape[axis]))
        found.pop("_", None)
        for letter, sized in found.items():
            axes = [axis for axis, length in sized if length > 1]  # The others are broadcast.
            yield Link(axes, None if letter in labels["out"] else Fill.ZERO, letter == tell)

    return links


def across(dim: int, *tensors: Shaped) -> Iterator[Link]:
    """The links among tensors of one rank, for each axis but `dim` in which they agree."""
    first = tensors[0]
    for axis in range(first.ndim):
        if axis != dim % first.ndim and all(x.shape[axis] == first.shape[axis] for x in tensors):
            yield Link([x[axis] for x in tensors])


def along(fill: Fill | None) -> Rule:
    """For an op that keeps its shape, and combines the elements along `dim`. With a `fill`, that may be padded."""

    def links(x: Shaped, dim: int, out: Shaped, **_: Any) -> Iterator[Link]:
        yield from across(dim, x, out)
        if fill and x.ndim:
            yield Link([x[dim], out[dim]], fill)

    return links


def reducing(fill: Fill | None) -> Rule:
    """For a reduction over `dims` or `dim`. With a `fill`, those may be padded too."""

    def links(x: Shaped, out: Any, dims: Any = None, dim: Any = None, **_: Any) -> Iterator[Link]:
        results = out if isinstance(out, tuple) else (out,)
        if dims == () and results[0].shape == x.shape:  # To `any` and `all`, no dims means none.
            return
        named = dim if dims is None else dims
        named = (named,) if isinstance(named, int) else named or range(x.ndim)
        reduced = {axis % x.ndim for axis in named} if x.ndim else set()
        kept = [axis for axis in range(x.ndim) if axis not in reduced]
        for position, axis in enumerate(kept):
            yield Link([x[axis], *(y[axis if y.ndim == x.ndim else position] for y in results)])
        yield from (Link([x[axis]], fill) for axis in reduced if fill)

    return links
