"""Time each workload's contenders in turn, check their results against torch CPU, and print the table."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.release import environment

NPU = ("npu compile", "npu graph", "npu eager")
EVERYONE = ("torch eager", "Inductor", "torchax jit", "torchax eager", *NPU, "XLA matmul")
ROWS = {
    **{f"{w}-{d}": EVERYONE for w in ("chain", "bert", "llama", "resnet") for d in ("float32", "float16")},
    "resnet-float32": (*EVERYONE, "npu ideal"),  # The one row on which the default chip does more.
    "baddbmm-float16": ("torch fp32", "npu graph"),
    "train-float32": ("torch eager", "npu compile", "npu graph"),
    "train-float16": ("torch eager", "npu graph"),
    "generate-float32": ("torch eager", "npu graph"),
    "generate-float16": ("torch eager", "npu graph"),
}
TOLERANCE = {"float32": 5e-3, "float16": 3e-2}
"""Of the largest element of the reference. The first leaves room for the default chip's HF32 convolutions."""
BUDGET = 4.0
"""A contender sits out the remaining rounds once it has had two and used this many seconds."""


class Worker:
    def __init__(self, contender: str, args: argparse.Namespace) -> None:
        name = contender.removeprefix(report.RELEASED)
        python = args.torchax_python if name.startswith("torchax") else sys.executable
        variables = {"NPUJAX_DISABLE": "0" if name.startswith("npu") else "1", "NPUJAX_CACHE": "off"}
        command = [python, "-P", "-m", "benchmarks.worker", name]
        env = environment(None if name == contender else args.release, **variables)
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)

    def ask(self, **request: Any) -> dict[str, Any]:
        """Raises EOFError if the contender has died."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise EOFError
        return json.loads(line)


@contextlib.contextmanager
def _workers(contenders: list[str], args: argparse.Namespace) -> Iterator[dict[str, Worker]]:
    workers = {contender: Worker(contender, args) for contender in contenders}
    try:
        yield workers
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.wait()


def measure(row: str, contenders: list[str], args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    workload, dtype = row.split("-")
    results: dict[str, Any] = {}
    with _workers(contenders, args) as workers:
        reference = scratch / f"{workload}.npy"
        for name, worker in workers.items():
            try:
                first = worker.ask(workload=workload, dtype=dtype, save=str(scratch / "result.npy"))
            except EOFError:
                print(f"{row}: {name} failed", file=sys.stderr)
                continue
            result = np.load(scratch / "result.npy")
            if name == "torch fp32" or (name, dtype) == ("torch eager", "float32"):
                np.save(reference, result)
            error = None
            if name != "XLA matmul" and reference.exists():
                error = float(np.abs(result - np.load(reference)).max() / np.abs(np.load(reference)).max())
            for _ in range(2):  # An optimizer's first steps are not like the rest, nor are an allocator's.
                worker.ask()
            results[name] = {"first": first["seconds"], "error": error, "times": [], "compiles": 0}
        for _ in range(args.rounds):
            for name, entry in results.items():
                if len(entry["times"]) < 2 or sum(entry["times"]) < BUDGET:
                    answer = workers[name].ask()
                    entry["times"].append(answer["seconds"])
                    entry |= {"peak": answer["peak"], "compiles": entry["compiles"] + answer["compiles"]}
    for entry in results.values():
        entry["median"] = statistics.median(entry["times"])
        entry["right"] = entry["error"] is None or entry["error"] <= TOLERANCE[dtype]
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=[""], help="only the rows whose names contain one of these"
    )
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--torchax-python", help="the interpreter of an environment that has torchax")
    parser.add_argument(
        "--release", type=Path, help="also run the source of an earlier release, in this folder"
    )
    parser.add_argument("--json", type=Path, help="write every measurement here")
    parser.add_argument("--plot", type=Path, help="draw the inference rows here")
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for row in (row for row in ROWS if any(text in row for text in args.rows)):
            contenders = [
                c for c in ROWS[row] if c not in args.without and (args.torchax_python or "torchax" not in c)
            ]
            contenders += [report.RELEASED + c for c in contenders if args.release and c in NPU]
            results[row] = measure(row, contenders, args, Path(scratch))
            print(report.details(row, results[row]), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    print(report.ratios(results))
    if args.plot:
        report.plot(results, args.plot)
    return int(
        any(not e["right"] for row in results.values() for name, e in row.items() if name.startswith("npu"))
    )


sys.exit(main())
