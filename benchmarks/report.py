"""Measurements as text and as a plot."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

Row = dict[str, dict[str, Any]]
PEERS = ("torch eager", "Inductor", "torchax jit")
RELEASED = "old "
"""Starts the name of a contender that runs an earlier release."""


def details(name: str, row: Row) -> str:
    lines = [
        f"{name:<18}{'median ms':>10}{'min to max':>20}{'first s':>9}{'peak MB':>9}{'error':>9}{'compiles':>10}"
    ]
    for contender, e in row.items():
        spread = f"{min(e['times']) * 1e3:.1f} to {max(e['times']) * 1e3:.1f}"
        error = "" if e["error"] is None else f"{e['error']:.0e}"
        lines.append(
            f"  {contender:<16}{e['median'] * 1e3:>10.1f}{spread:>20}{e['first']:>9.1f}{e['peak'] / 1e6:>9.0f}"
            f"{error:>9}{e['compiles']:>10}{'' if e['right'] else '  WRONG'}"
        )
    return "\n".join(lines)


def speedups(results: dict[str, Row], contender: str, rivals: tuple[str, ...]) -> dict[str, float]:
    """Against the fastest rival that got the right answer, in each inference row."""
    found = {}
    for name, row in results.items():
        times = [row[rival]["median"] for rival in rivals if rival in row and row[rival]["right"]]
        if times and contender in row and not name.startswith(("train", "generate")):
            found[name] = min(times) / row[contender]["median"]
    return found


def ratios(results: dict[str, Row]) -> str:
    lines = []
    for contender, rivals in (
        ("npu compile", PEERS),
        ("npu graph", PEERS),
        ("npu eager", ("torchax eager",)),
    ):
        if found := speedups(results, contender, rivals):
            each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items())
            mean = statistics.geometric_mean(found.values())
            lines.append(f"{contender} against the best of {', '.join(rivals)}: {mean:.2f}x ({each})")
    medians = {
        (name, contender): e["median"] for name, row in results.items() for contender, e in row.items()
    }
    for ours, theirs in (
        *((row, (row, "torch eager")) for row in ("chain-float32", "train-float32", "generate-float32")),
        ("baddbmm-float16", ("baddbmm-float16", "torch fp32")),
        ("resnet-float32", ("resnet-float32", "npu ideal")),
    ):
        if (ours, "npu graph") in medians and theirs in medians:
            ratio = medians[theirs] / medians[ours, "npu graph"]
            lines.append(f"{ours} npu graph against {' '.join(theirs)}: {ratio:.2f}x")
    training = results.get("train-float32", {})
    for contender in ("npu graph", "npu compile"):
        if {contender, "torch eager"} <= training.keys():
            ratio = training[contender]["peak"] / training["torch eager"]["peak"]
            lines.append(f"train-float32 {contender} takes {ratio:.2f}x the peak memory of torch eager")
    for (name, contender), median in medians.items():
        if (name, RELEASED + contender) in medians:
            ratio = median / medians[name, RELEASED + contender]
            lines.append(f"{name} {contender} takes {ratio:.2f}x the release's time")
    return "\n".join(lines)


def plot(results: dict[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    names = list(speedups(results, "npu graph", PEERS))
    shown = zip((*PEERS, "npu graph", "npu compile"), ("#c9c9c9", "#999999", "#5f5f5f", "#6aaed6", "#0b559f"))
    for place, (contender, colour) in enumerate(shown):
        found = speedups(results, contender, PEERS)
        positions = [names.index(name) + (place - 2) * 0.16 for name in found]
        axes.bar(positions, list(found.values()), 0.16, label=contender, color=colour)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(names)), [name.replace("-float", "\nfp") for name in names])
    axes.set_ylabel("speed, fastest peer = 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
