"""`python -m benchmarks.first_run --release FOLDER`: how long a first run takes, here and on an earlier release.

Every measurement has a process of its own. They are taken in turn, and the median of the rounds is shown.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.release import environment

MODELS = ("llama", "t5", "moe", "resnet")


def _run(job: str, device: str = "npu", cache: str = "off", release: Path | None = None) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "benchmarks.suites", device, job]
    return json.loads(subprocess.check_output(command, env=environment(release, NPUJAX_CACHE=cache)))


def _cold(job: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return _run(job, cache=cache)


def _medians(job: str, rounds: list[dict[str, dict[str, Any]]]) -> dict[str, float]:
    """Seconds by contender. All have to agree on the result, to within the chip's HF32 convolutions."""
    sums = {name: run["checksum"] for runs in rounds for name, run in runs.items()}
    if not math.isclose(min(sums.values()), max(sums.values()), rel_tol=5e-3):
        raise SystemExit(f"{job}: the results differ: {sums}")
    return {name: statistics.median(runs[name]["seconds"] for runs in rounds) for name in rounds[0]}


def against_the_release(job: str, args: argparse.Namespace) -> None:
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as cache:
            runs = {"release": _run(job, release=args.release)}
            runs |= {name: _run(job, cache=cache) for name in ("empty cache", "second process")}
        rounds.append(runs if job == "remedy" else runs | {"torch CPU": _run(job, "cpu")})
    seconds = _medians(job, rounds)
    for name, time in seconds.items():
        compiles = rounds[0][name].get("compiles", 0)
        print(f"{job:<18}{name:<16}{time:>7.2f} s{seconds['release'] / time:>7.1f}x{compiles:>5} compiles")


def depth(job: str, args: argparse.Namespace) -> None:
    model = job.removeprefix("depth-")
    times = [[_cold(f"{n}-layers-{model}")["seconds"] for n in (2, 32)] for _ in range(args.rounds)]
    shallow, deep = map(statistics.median, zip(*times))
    print(f"{job:<18}2 layers {shallow:.2f} s, 32 layers {deep:.2f} s: {deep / shallow:.1f}x")


def decoding(job: str, args: argparse.Namespace) -> None:
    runs = {"npu": _cold(job), "cpu": _run(job, "cpu")}
    seconds = _medians(job, [runs])
    print(
        f"{job:<18}{runs['npu']['compiles']} compiles, {seconds['npu']:.1f} s, torch CPU {seconds['cpu']:.1f} s"
    )


ROWS = {
    **{f"suite-{model}": against_the_release for model in MODELS},
    **{f"depth-{model}": depth for model in MODELS},
    **{f"decoding-{model}": decoding for model in MODELS[:3]},
    "remedy": against_the_release,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_run", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=[""], help="only the rows whose names contain one of these"
    )
    parser.add_argument("--release", type=Path, required=True, help="a folder with that release's source")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for job, measure in ROWS.items():
        if any(text in job for text in args.rows):
            measure(job, args)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
