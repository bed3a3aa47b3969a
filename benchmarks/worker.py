"""One contender, in a process of its own, so that its first call and its peak memory are its own too."""

from __future__ import annotations

import json
import resource
import sys
import time
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, Step


def _compiles() -> int:
    return sys.modules["npujax"].metrics().compiles if "npujax" in sys.modules else 0


def _ceiling() -> Step:
    import jax

    a = jax.numpy.ones((1024, 1024))
    return lambda: jax.numpy.matmul(a, a, precision="highest").block_until_ready()


def _prepare(contender: str, workload: str, dtype: str) -> Step:
    if contender == "XLA matmul":
        return _ceiling()
    module, inputs = workloads.build(workload, getattr(torch, dtype))
    return CONTENDERS[contender](module, list(inputs), workload == "train")


def main(contender: str) -> None:
    """Answers each request on standard input with a line on standard output."""
    answers, sys.stdout = sys.stdout, sys.stderr
    step: Any = None
    for request in map(json.loads, sys.stdin):
        if "workload" in request:
            step = _prepare(contender, request["workload"], request["dtype"])
        before, start = _compiles(), time.perf_counter()
        result = step()
        answer = {"seconds": time.perf_counter() - start, "compiles": _compiles() - before}
        answer["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if "save" in request:
            np.save(request["save"], result.cpu().float() if torch.is_tensor(result) else np.float32(result))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
