"""Answering for a new signature from an earlier one, where the two differ only in lengths that do not matter.

Each step of a decoding loop brings a few dozen new signatures, and tracing them would take longer than the step.
An op that can run on padded arrays has declared that it treats all lengths of its linked axes alike.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from npujax.backend.private import tree_leaves, tree_map
from npujax.graph import Op, Type
from npujax.lowering import registry
from npujax.lowering.axes import Axis
from npujax.lowering.tracing import collector_paused
from npujax.runtime import cache
from npujax.runtime.growth import arguments, links

_latest: dict[Hashable, tuple[Op, Any]] = {}
"""For each outline, the last op that was traced, with its results, and the answer."""
MAX_OUTLINES = 4096


def _is_type(x: Any) -> bool:
    return isinstance(x, Type)


def _outline(op: Op) -> Hashable:
    """All but the static arguments and the lengths above 1."""
    types = [(type_.dtype, tuple([min(n, 2) for n in type_.shape])) for type_ in op.operands + op.results]
    return op.name, registry.find(op.name), tuple(types)


def _result_shapes(earlier: Op, op: Op) -> list[tuple[int, ...]] | None:
    """Those of `op`, if it is `earlier` with other lengths along its linked axes."""
    known = links(earlier, None)
    old, new = (arguments(x, range(len(op.operands))) for x in (earlier, op))
    stated = {link.static for link in known.values() if link.static}
    if not known or any(repr(old[name]) != repr(new[name]) for name in old.keys() - stated):
        return None
    before = [type_.shape for type_ in earlier.operands + earlier.results]
    after = [type_.shape for type_ in op.operands + op.results]
    for name in stated if not op.results else ():
        if _is_type(new[name]) and (new[name].dtype, new[name].ndim) != (old[name].dtype, old[name].ndim):
            return None
        after.append(new[name].shape if _is_type(new[name]) else (new[name],))
    if stated and min(after[-1]) < 1:
        return None
    changes = {
        Axis(i, axis): n - before[i][axis] for i, shape in enumerate(after) for axis, n in enumerate(shape)
    }
    for axis in [axis for axis, change in changes.items() if change]:
        if axis not in known or any(
            changes.setdefault(x, changes[axis]) != changes[axis] for x in known[axis].axes
        ):
            return None
    slots = range(len(op.operands), len(before))
    return [tuple(n + changes.get(Axis(i, axis), 0) for axis, n in enumerate(before[i])) for i in slots]


def answer(question: str, trace: Callable[[Op], Any], op: Op) -> Any:
    """What `trace(op)` gives. If `op` has no results yet, that is their types."""
    key = question, _outline(op)
    earlier, found = _latest.get(key, (None, None))
    if earlier is not None and (shapes := _result_shapes(earlier, op)) is not None:
        return (
            found
            if op.results
            else tree_map(lambda x: x._replace(shape=shapes.pop(0)), found, is_leaf=_is_type)
        )
    with collector_paused():
        found = cache.remembered(question, trace, op)
    results = op.results or tuple(tree_leaves(found, is_leaf=_is_type))
    if results and all(map(_is_type, results)):
        if len(_latest) >= MAX_OUTLINES:
            _latest.clear()
        _latest[key] = op.replace(results=results), found
    return found
