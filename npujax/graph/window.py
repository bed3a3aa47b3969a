"""Where a view lies in its storage: the static argument of the `view` and `update` ops."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Window(NamedTuple):
    """How a view lies in a flat storage."""

    shape: Shape
    stride: Shape
    frame: Shape | None
    """A shape for the storage in which the view is a box, if there is one."""

    @property
    def axes(self) -> list[int]:
        """The axes that move through memory, outermost first."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1 and self.stride[axis]]
        return sorted(moving, key=lambda axis: -self.stride[axis])

    @property
    def box(self) -> Shape:
        """The view's extent in the frame, whose first and last axes lie outside and inside all strides."""
        return (*(self.shape[axis] for axis in self.axes), 1)

    def __str__(self) -> str:
        return f"size={list(self.shape)}, stride={list(self.stride)}"


def window(shape: Shape, stride: Shape, offset: int, length: int) -> Window:
    """Describe a view of a storage that is `length` elements long."""
    # The stride of an axis of length 1 means nothing, and would tell apart views that are the same.
    view = Window(shape, tuple(step * (n > 1) for n, step in zip(shape, stride)), None)
    pitches = [length, *(stride[axis] for axis in view.axes)]
    if any(outer % inner for outer, inner in zip(pitches, pitches[1:])):  # noqa: RUF007
        return view
    frame = tuple(outer // inner for outer, inner in zip(pitches, [*pitches[1:], 1]))
    corner = np.unravel_index(offset, frame)
    fits = all(start + n <= limit for start, n, limit in zip(corner, view.box, frame))
    return view._replace(frame=frame) if fits else view
