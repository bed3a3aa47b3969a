"""`npujax.explain`: what the compiler makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from npujax.config import settings
from npujax.graph import Graph, render
from npujax.runtime import capacity, compiler, weights, xla
from npujax.runtime.pieces import schedule
from npujax.runtime.recorder import Observed, recorder


@dataclass(frozen=True, repr=False)
class Explanation:
    _programs: list[Graph]
    _text: str = ""
    """A pickle from release 0.1.0 holds the graphs alone."""

    def __repr__(self) -> str:
        recorded = "\n\n".join(f"== recorded ==\n{render(graph)}" for graph in self._programs)
        return self._text or recorded or "No npu op was recorded. Are the tensors on the npu?"


def _recorded(run: Observed, label: str) -> Iterator[str]:
    graph, data = run
    yield f"== {label}recorded ==\n{render(graph)}"
    cuts: tuple[int, ...] = ()
    if (roomy := capacity.give_room(graph, data)) is not None:
        graph, cuts = roomy.graph, roomy.cuts
        yield f"== {label}after give_room ==\n{render(graph)}"
    if not cuts and (hoisted := weights.hoist(graph, xla.device())) is not None:
        graph = hoisted.graph
        yield f"== {label}after hoist ==\n{render(graph)}"
    yield from _sections(graph, label, cuts)


def _sections(graph: Graph, label: str, cuts: tuple[int, ...] = ()) -> Iterator[str]:
    if (plan := schedule(graph, (), cuts)) is not None:
        starts = list(plan.cuts)
        yield f"== {label}after partition ==\nNew pieces start at the nodes {starts}. Equal ones are shown once."
        for number, piece in enumerate(dict.fromkeys(piece.graph for piece in plan.pieces), 1):
            yield f"== {label}piece {number}, recorded ==\n{render(piece)}"
            yield from _sections(piece, f"{label}piece {number}, ")
        return
    lowered, shown = compiler.Lowered(graph), render(graph)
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
        with recorder.observing() as runs:
            _results = fn(*args, **kwargs)  # Held, so that they are the program's outputs.
    labels = [f"program {n} of {len(runs)}, " * (len(runs) > 1) for n in range(1, len(runs) + 1)]
    sections = (text for pair in zip(runs, labels) for text in _recorded(*pair))
    return Explanation([run.graph for run in runs], "\n\n".join(sections))
