"""The layout passes, in the order that they run.

A recorded graph is logical: a type only says which format its value is stored in. After these passes every
type is the shape of a real array, and every change of layout is a node.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from npujax.formats.packing import Packing, packing, physical
from npujax.graph import Builder, Graph, Op, Type, prune, rewrite

MAX_PADDING = 1.25
"""A pointwise op whose result will be unpacked anyway runs packed only up to this much extra work."""


def _pack(builder: Builder, x: int, recipe: Packing) -> int:
    return builder.unary("pack", x, Type(recipe.stored, builder.types[x].dtype), recipe)


def _unpack(builder: Builder, x: int, recipe: Packing) -> int:
    return builder.unary("unpack", x, Type(recipe.logical, builder.types[x].dtype), recipe)


def _source(builder: Builder, x: int, name: str) -> tuple[int, Packing] | tuple[None, None]:
    """If `x` comes from a node called `name`, that node's operand and recipe."""
    op, args = builder.producers.get(x, (None, ()))
    return (args[0], op.args[1]) if op is not None and op.name == name else (None, None)


def insert_packing(graph: Graph) -> Graph:
    """Unpack each operand, and pack each result, that is stored in an internal format."""

    def logical(types: tuple[Type, ...]) -> tuple[Type, ...]:
        return tuple(type_._replace(layout=None) for type_ in types)

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if all(type_.layout is None for type_ in op.operands + op.results):
            return builder.emit(op, args)
        args = [x if t.layout is None else _unpack(builder, x, packing(t)) for x, t in zip(args, op.operands)]
        plain = op.replace(operands=logical(op.operands), results=logical(op.results))
        results = args if op.name == "format_cast" else builder.emit(plain, args)
        return [x if t.layout is None else _pack(builder, x, packing(t)) for x, t in zip(results, op.results)]

    return rewrite(graph, rule, [physical(type_) for type_ in graph.inputs])


def cancel_packing(graph: Graph) -> Graph:
    """Remove a pack that undoes an unpack, and the reverse."""

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if op.name not in ("pack", "unpack"):
            return builder.emit(op, args)
        x, recipe = _source(builder, args[0], "unpack" if op.name == "pack" else "pack")
        if x is None or recipe != op.args[1]:
            return builder.emit(op, args)
        computed_packed = x in builder.producers and builder.producers[x][0].pointwise
        if op.name == "pack" and computed_packed and op.args[1].ragged:
            # exp(0) is 1 and 0/0 is NaN, but stored padding is always zero.
            x = builder.unary("zero_padding", x, builder.types[x], op.args[1].transposed, op.args[1].ragged)
        return [x]

    return prune(rewrite(graph, rule))


def keep_packed(graph: Graph) -> Graph:
    """Run a pointwise op on packed data where that saves work, by moving the unpack behind it."""
    repacked: set[int] = set()  # The values that reach a pack through pointwise ops alone.
    verdicts = []
    for op, args, results in reversed(list(graph.numbered())):
        verdicts.append(op.pointwise and not repacked.isdisjoint(results))
        if op.name == "pack" or verdicts[-1]:
            repacked.update(args)

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        will_be_packed = verdicts.pop()
        # Padding must not raise a flag, so an op with effects only ever sees logical values.
        if not op.pointwise or op.has_effects:
            return builder.emit(op, args)
        sources = {x: _source(builder, x, "unpack") for x in args if builder.types[x].shape}
        recipes = {recipe for _, recipe in sources.values()}
        if len(recipes) != 1 or (recipe := recipes.pop()) is None:
            return builder.emit(op, args)
        if not will_be_packed and math.prod(recipe.stored) > MAX_PADDING * math.prod(recipe.logical):
            return builder.emit(op, args)
        args = [x if (source := sources.get(x, (None,))[0]) is None else source for x in args]
        packed = op.replace(
            operands=tuple(builder.types[x] for x in args),
            results=tuple(Type(recipe.stored, type_.dtype) for type_ in op.results),
        )
        return [_unpack(builder, x, recipe) for x in builder.emit(packed, args)]

    return cancel_packing(rewrite(graph, rule))


def expand_packing(graph: Graph) -> Graph:
    """Spell out each remaining pack and unpack as pad or crop, reshape and transpose."""

    def rule(builder: Builder, op: Op, args: list[int]) -> Sequence[int]:
        if op.name not in ("pack", "unpack"):
            return builder.emit(op, args)
        r: Packing = op.args[1]
        if op.name == "pack":
            steps = [("reshape", r.lifted), ("pad", r.padded), ("reshape", r.split)]
            steps += [("transpose", r.transposed), ("reshape", r.stored)]
            order = r.order
        else:
            steps = [("reshape", r.transposed), ("transpose", r.split), ("reshape", r.padded)]
            steps += [("crop", r.lifted), ("reshape", r.logical)]
            order = tuple(np.argsort(r.order).tolist())
        (x,) = args
        for name, shape in steps:
            if name == "transpose":
                x = builder.unary(name, x, Type(shape, op.results[0].dtype), order)
            elif shape != builder.types[x].shape:
                x = builder.unary(name, x, Type(shape, op.results[0].dtype))
        return [x]

    return rewrite(graph, rule)
