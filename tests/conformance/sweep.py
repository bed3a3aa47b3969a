"""Run the OpInfo database on the device, and print the figures of docs/coverage.md.

A check with nothing to compare is left out of the figures. Exits 1 if a failure is not the one listed in
known/, if a listed one does not occur, or if nothing at all was compared.
"""

import argparse
import contextlib
import faulthandler
import gc
import json
import multiprocessing
import queue
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from tqdm import tqdm

import npujax
from conformance.judge import CHECKS, KNOWN, OPS, NothingCompared, is_known, run_check

TIMEOUT = 900

torch.set_num_threads(1)
gc.freeze()  # Otherwise the collector keeps walking the database.


def judge(name, checks, limit, verbose):
    faulthandler.enable()
    outcomes = {}
    for check in checks:
        faulthandler.dump_traceback_later(TIMEOUT, exit=True)
        before = npujax.metrics().fallbacks
        try:
            run_check(name, check, limit)
            failure, known = None, False
        except Exception as error:
            if isinstance(error, NothingCompared) and (name, check) not in KNOWN:
                continue
            known = is_known(name, check, error)
            brief = " ".join(f"{type(error).__name__}: {error}".split())[:420]
            failure = (
                traceback.format_exc() if verbose else f"{brief} {getattr(error, '__notes__', [''])[-1]:.300}"
            )
            with contextlib.suppress(Exception):
                torch.npu.synchronize()
        fallbacks = sorted(npujax.metrics().fallbacks - before)
        outcomes[check] = {"failure": failure, "known": known, "fallbacks": fallbacks}
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def isolated(names, jobs, *options):
    """Judge each op in a worker process, so that a crash or a hang costs that op alone."""

    def worker():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=100)

    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(worker())

    def one(name):
        pool = idle.get()
        try:
            return pool.submit(judge, name, *options).result()
        except BrokenProcessPool:
            pool = worker()
            return {
                check: {"failure": "CRASH or hang", "known": False, "fallbacks": []} for check in options[0]
            }
        finally:
            idle.put(pool)

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(one, names)


def summary(results):
    def row(label, verdicts):
        verdicts = list(verdicts)
        if verdicts:
            print(f"{label:<28}{sum(verdicts):>4} of {len(verdicts):>3}  {sum(verdicts) / len(verdicts):.1%}")

    for check in dict.fromkeys(check for outcomes in results.values() for check in outcomes):
        row(check, (not r[check]["failure"] for r in results.values() if check in r))
    values = [[o for check, o in r.items() if check != "errors"] for r in results.values()]
    row(
        "all pass, with no fallback",
        (not any(o["failure"] or o["fallbacks"] for o in r) for r in values if r),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default=".*", help="a regular expression for whole OpInfo names"
    )
    parser.add_argument("--checks", nargs="+", default=CHECKS, help="dtype names, grad, errors")
    parser.add_argument(
        "--samples", type=int, help="at most this many samples for each check, picked by seed"
    )
    parser.add_argument("--jobs", type=int, default=0, help="worker processes; 0 runs in this one")
    parser.add_argument("--json", type=Path, help="write every outcome here")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    args = parser.parse_args()
    names = [name for name in OPS if re.fullmatch(args.pattern, name)]
    options = (args.checks, args.samples, args.verbose)
    stream = isolated(names, args.jobs, *options) if args.jobs else (judge(name, *options) for name in names)
    results, surprises = {}, 0
    for name, outcomes in zip(names, tqdm(stream, total=len(names), unit="op", disable=None)):
        results[name] = outcomes
        for check, outcome in outcomes.items():
            if outcome["failure"] and not outcome["known"]:
                tqdm.write(f"FAIL {name} {check}: {outcome['failure']}")
            elif (name, check) in KNOWN and not outcome["failure"] and args.samples is None:
                tqdm.write(f"PASS {name} {check}, though it is listed in known/")
            else:
                continue
            surprises += 1
        if fallbacks := sorted({op for outcome in outcomes.values() for op in outcome["fallbacks"]}):
            tqdm.write(f"fallback {name}: {', '.join(fallbacks)}")
        sys.stdout.flush()
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    summary(results)
    sys.exit(1 if surprises else 0 if any(results.values()) else "Nothing was compared.")


if __name__ == "__main__":
    main()
