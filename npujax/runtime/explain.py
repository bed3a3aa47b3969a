"""`npujax.explain`: what the compiler makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from npujax.config import settings
from npujax.graph import Graph, render
from npujax.graph.split import split
from npujax.runtime import compiler, partition
from npujax.runtime.recorder import recorder


@dataclass(frozen=True, repr=False)
class Explanation:
    _programs: list[Graph]
    _text: str = ""
    """A pickle from release 0.1.0 holds the graphs alone."""

    def __repr__(self) -> str:
        recorded = "\n\n".join(f"== recorded ==\n{render(graph)}" for graph in self._programs)
        return self._text or recorded or "No npu op was recorded. Are the tensors on the npu?"


def _sections(graph: Graph, label: str) -> Iterator[str]:
    yield f"== {label}recorded ==\n{(shown := render(graph))}"
    if cuts := partition.cuts(graph, donates=False):
        yield f"== {label}after partition ==\nNew pieces start at the nodes {cuts}. Equal ones are shown once."
        for number, piece in enumerate(dict.fromkeys(piece.graph for piece in split(graph, cuts)), 1):
            yield from _sections(piece, f"{label}piece {number}, ")
        return
    lowered = compiler.Lowered(graph)
    stages = [(name, render(stage)) for name, stage in compiler.stages(graph)]
    for name, text in stages + [(name, str(jaxpr)) for name, jaxpr in lowered.jaxprs.items()]:
        yield f"== {label}after {name} ==\n{'(no change)' if text == shown else text}"
        shown = text
    yield f"== {label}StableHLO ==\n{lowered.stablehlo.as_text()}"


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Run `fn` in graph mode, and return its graph as recorded, after each stage, and as StableHLO.

    Print the result. A function that reads a value on the way gives several programs.
    """
    with recorder.lock, settings.configure(mode="graph"):
        recorder.flush()
        with recorder.observing() as graphs:
            _results = fn(*args, **kwargs)  # Held, so that they are the program's outputs.
    labels = [f"program {n} of {len(graphs)}, " * (len(graphs) > 1) for n in range(1, len(graphs) + 1)]
    return Explanation(graphs, "\n\n".join(text for pair in zip(graphs, labels) for text in _sections(*pair)))
