"""Graphs as text."""

from __future__ import annotations

from typing import Any

from npujax.graph.ir import Graph, Ref, Type


def render_type(type_: Type) -> str:
    if type_.host:
        return f"number<{type_.dtype}>"
    layout = "" if type_.layout is None else f"@{type_.layout}"
    return f"{type_.dtype}[{','.join(map(str, type_.shape))}]{layout}"


def _argument(template: Any, args: tuple[int, ...]) -> str:
    if isinstance(template, Ref):
        return f"%{args[template.index]}"
    if isinstance(template, Type):
        return render_type(template)
    if type(template) is tuple:
        return f"[{', '.join(_argument(item, args) for item in template)}]"
    return str(template)


def render(graph: Graph) -> str:
    inputs = ", ".join(f"%{i}: {render_type(type_)}" for i, type_ in enumerate(graph.inputs))
    lines = [f"graph({inputs}):"]
    for op, args, results in graph.numbered():
        names = ", ".join(f"%{i}: {render_type(type_)}" for i, type_ in zip(results, op.results))
        shown = [_argument(template, args) for template in op.args]
        shown += [f"{key}={_argument(template, args)}" for key, template in op.kwargs]
        lines.append(f"  {names} = {op.name}({', '.join(shown)})")
    lines.append(f"  return {', '.join(f'%{i}' for i in graph.outputs)}")
    return "\n".join(lines)
