"""What every pass must leave true."""

from __future__ import annotations

from npujax.graph.ir import Graph
from npujax.graph.text import render


def validate(graph: Graph) -> None:
    """Raise unless each value is defined before its use and has the type that its user expects."""
    types = graph.types()
    for op, args, results in graph.numbered():
        if not all(0 <= arg < results.start for arg in args):
            raise ValueError(f"{op.name} uses a value that is not defined yet:\n{render(graph)}")
        # Whether a number comes from the host makes no difference to the op that uses it.
        if [types[arg][:3] for arg in args] != [type_[:3] for type_ in op.operands]:
            raise ValueError(f"{op.name} expects {op.operands}:\n{render(graph)}")
    if not all(0 <= output < len(types) for output in graph.outputs):
        raise ValueError(f"an output is not defined:\n{render(graph)}")
