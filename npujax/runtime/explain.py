"""`npujax.explain`: what the compiler makes of a function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npujax.config import settings
from npujax.graph import Graph, render
from npujax.runtime import compiler
from npujax.runtime.stream import stream


@dataclass(frozen=True, repr=False)
class Explanation:
    _programs: list[Graph]

    def __repr__(self) -> str:
        sections = []
        for number, graph in enumerate(self._programs, 1):
            prefix = f"program {number} of {len(self._programs)}, " if len(self._programs) > 1 else ""
            shown = render(graph)
            sections.append(f"== {prefix}recorded ==\n{shown}")
            for name, stage in compiler.stages(graph):
                before, shown = shown, render(stage)
                sections.append(f"== {prefix}after {name} ==\n{'(no change)' if shown == before else shown}")
            sections.append(f"== {prefix}StableHLO ==\n{compiler.Lowered(graph).stablehlo.as_text()}")
        return "\n\n".join(sections) or "No npu op was recorded. Are the tensors on the npu?"


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Run `fn` in graph mode, and return its graph as recorded, after each pass, and as StableHLO.

    Print the result. A function that reads a value on the way gives several programs.
    """
    programs: list[Graph] = []
    with stream.lock, settings.configure(mode="graph"):
        stream.flush()
        stream.observers.append(programs)
        try:
            results = fn(*args, **kwargs)  # Held, so that they are the program's outputs.
            stream.flush()
            del results
        finally:
            stream.observers.pop()
    return Explanation(programs)
