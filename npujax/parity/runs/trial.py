"""One program on one chip: shadowed in eager mode, then on the CPU, then in graph mode."""

from __future__ import annotations

import contextlib
import gc
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.backend import private
from npujax.config import settings
from npujax.parity import measures
from npujax.parity.measures import Measures, is_inexact, measure, real, widened
from npujax.parity.records import Check, Finding, Run, blame, finding_at, first_fault
from npujax.parity.runs import fusion
from npujax.parity.runs.host import OnHost
from npujax.parity.runs.program import GRADIENT, Program, named
from npujax.parity.shadowing.calls import ideal
from npujax.parity.shadowing.draws import Draws, rewinding
from npujax.parity.shadowing.shadow import Shadow
from npujax.parity.shadowing.sites import Sites
from npujax.parity.shadowing.spool import Spool, Ticket
from npujax.parity.shadowing.twins import History

SAMPLE = 16384
"""Module boundaries only locate a difference that the outputs show, so this many elements of each will do."""


class _Kept(NamedTuple):
    """A tensor of the eager run."""

    actual: Ticket
    twin: Ticket | None
    history: History
    shape: torch.Size


def _sample(x: Tensor) -> Tensor:
    flat = x.detach().reshape(-1)
    return (
        flat if len(flat) <= SAMPLE else flat[torch.arange(SAMPLE, device="cpu") * 1_000_000_007 % len(flat)]
    )


def _rms(x: Tensor) -> float:
    return float(real(x).nan_to_num(0.0, 0.0, 0.0).norm()) / math.sqrt(max(x.numel(), 1))


@contextlib.contextmanager
def one_run() -> Iterator[None]:
    with rewinding():
        yield
    gc.collect(1)  # A copy of the model may be part of a cycle, and the next is about to be made.


class Trial:
    def __init__(self, program: Program, spool: Spool) -> None:
        self.run = Run(settings.current().chip.name)
        self._program, self._spool, self._draws = program, spool, Draws(spool)
        self._boundaries: dict[tuple[str, int], _Kept] = {}
        self._calls: Counter[str] = Counter()
        self._results: dict[str, _Kept] = {}
        self._expected: dict[str, Tensor] = {}
        self._parted: Finding | None = None
        """The first boundary at which the two devices ran different programs."""
        self._gradient_floor = 0.0
        self._shadow = Shadow(Sites({}))

    # The three runs.

    def _eager(self) -> None:
        instance = self._program.instance("npu")
        sites = Sites(instance.roots, self._keep_boundary)
        self._shadow = Shadow(sites, self._draws)
        self.run.ops = self._shadow.rows
        with settings.Change(mode="eager"), sites.following(), self._shadow:
            results = instance.run()
        self._results = {name: self._keep(x, Tensor.detach) for name, x in results.items()}
        self._shadow.twins.clear()

    def _cpu(self) -> None:
        instance = self._program.instance("cpu")
        self._calls.clear()
        with ideal(), Sites(instance.roots, self._check_boundary).following(), self._draws, OnHost():
            results = instance.run()
        self._expected = {name: widened(x.detach().cpu()) for name, x in results.items()}

    def _graph(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> dict[str, Tensor]:
        with one_run():
            instance = self._program.instance("npu")
            with settings.Change(mode="graph"):
                with mode or contextlib.nullcontext():
                    results = instance.run()
                del instance
                return {name: x.detach().cpu() for name, x in results.items()}

    # What passes between them.

    def _keep(self, x: Tensor, select: Callable[[Tensor], Tensor]) -> _Kept:
        twin = self._shadow.twins.read(x)
        return _Kept(
            self._spool.put(select(x.detach().cpu())),
            None if twin is None else self._spool.put(select(twin)),
            self._shadow.twins.history(x),
            x.shape,
        )

    def _crossing(self, side: str, path: str, values: Any) -> Iterator[tuple[tuple[str, int], Tensor]]:
        for name, x in named(values, f"{path} {side}".lstrip()):
            if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested:
                self._calls[name] += 1
                yield (name, self._calls[name]), x

    def _keep_boundary(self, side: str, path: str, maker: str, values: Any) -> None:
        with private.unobserved():
            for key, x in self._crossing(side, path, values):
                with contextlib.suppress(RuntimeError, NotImplementedError):  # Inside vmap, it has no values.
                    self._boundaries[key] = self._keep(x, _sample)

    def _check_boundary(self, side: str, path: str, maker: str, values: Any) -> None:
        with private.unobserved(), private.without_function_modes():
            for key, x in self._crossing(side, path, values):
                kept = self._boundaries.pop(key, None)
                if kept is None or kept.shape != x.shape:
                    continue
                expected = _sample(x.cpu())
                if side == "output":
                    self.run.modules.append(Check(key[0], measure(self._spool.get(kept.actual), expected)))
                if self._parted is None and self._is_other_program(key[0], kept, expected):
                    self._parted = Finding("branch", kept.history.writer, maker, key[0])

    # Judging.

    def _measure(self, name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Measures:
        """A gradient that is zero in theory is all noise, so gradients share a least scale."""
        floor = self._gradient_floor if name.startswith(GRADIENT) else 0.0
        return measure(actual, expected, dtype=dtype, floor=floor)

    def _limit(self, name: str, dtype: torch.dtype) -> float:
        """A rounding that flips a ReLU changes a whole element of a gradient, hence the square root."""
        if not is_inexact(dtype):
            return 0.0
        limit = self._precision(dtype).run_limit
        return math.sqrt(limit) if name.startswith(GRADIENT) else limit

    def _precision(self, dtype: torch.dtype) -> measures.Precision:
        return measures.coarsest(self._shadow.precision, measures.precision_of(dtype))

    def _exceeds_rounding(self, name: str, gap: Measures, rounding: Measures, dtype: torch.dtype) -> bool:
        """Whether two runs are further apart than the rounding that was measured on one of them explains."""
        limit = self._precision(dtype).op_limit if is_inexact(dtype) else 0.0
        if name.startswith(GRADIENT):
            return gap.l2 > 4 * rounding.l2 + math.sqrt(limit)
        return gap.error > 4 * rounding.error + limit

    def _is_other_program(self, name: str, kept: _Kept, expected: Tensor) -> bool:
        """The twin has the npu's ops and the CPU's arithmetic. If it too differs from the CPU, the ops do."""
        actual = self._spool.get(kept.actual)
        twin = actual if kept.twin is None else self._spool.get(kept.twin)
        gap = self._measure(name, twin, expected, actual.dtype)
        if self._shadow.read_floats and gap.l2 <= self._limit(name, actual.dtype):
            return False
        rounding = self._measure(name, actual, twin, actual.dtype)
        return self._exceeds_rounding(name, gap, rounding, actual.dtype)

    def _judge_result(self, name: str, kept: _Kept) -> Finding | None:
        actual, expected, history = self._spool.get(kept.actual), self._expected[name], kept.history
        found, limit = self._measure(name, actual, expected, actual.dtype), self._limit(name, actual.dtype)
        self.run.outputs.append(Check(name, found, limit=limit))
        detail = f"{name} is off by {found.l2:.2g}"
        if actual.shape != expected.shape:
            detail = f"{name} has size {list(actual.shape)} on the npu and {list(expected.shape)} on the CPU"
        elif found.nonfinite:
            detail = f"{name} has inf or NaN on one side only"
        if self._is_other_program(name, kept, expected):
            if self._parted is not None:
                return replace(self._parted, detail=f"{detail}; the first to differ is {self._parted.detail}")
            return finding_at("branch", history.writer, detail)
        if (found.l2 if limit else found.error) <= limit:
            return None
        origin = history.origin
        if origin is not None and origin.status in ("underflow", "clipped"):
            return blame(origin, detail)
        return finding_at("drift", origin, f"{detail}, over the limit of {limit:.2g}")

    def _judge_results(self) -> Finding | None:
        if not self._draws.paired:
            self.run.notes.append(
                "The CPU drew other random numbers, so outputs are compared with the npu's own ops in fp32."
            )
            self.run.modules.clear()
            self._expected = {n: self._spool.get(k.twin or k.actual) for n, k in self._results.items()}
        sizes = [_rms(x) for name, x in self._expected.items() if name.startswith(GRADIENT)]
        self._gradient_floor = self._shadow.precision.run_limit * max(sizes, default=0.0)
        shared = {name: kept for name, kept in self._results.items() if name in self._expected}
        findings = [self._judge_result(name, kept) for name, kept in shared.items()]
        odd = sorted(n for n in self._results.keys() ^ self._expected.keys() if not n.endswith(" afterwards"))
        if odd:
            findings.append(Finding("branch", detail=f"only one device returned {odd[0]}"))
        return next(filter(None, findings), None)

    def _graph_difference(self, results: dict[str, Tensor]) -> str | None:
        for check in self.run.outputs:
            if check.name not in results:
                return f"{check.name} is missing"
            eager = self._spool.get(self._results[check.name].actual)
            gap = self._measure(check.name, results[check.name], eager, eager.dtype)
            if self._exceeds_rounding(check.name, gap, check.eager, eager.dtype):
                return f"{check.name} is off by {gap.l2:.2g} from eager mode"
        return None

    def eager_against_cpu(self) -> bool:
        """False if the npu could not finish. A program that fails on the CPU too raises."""
        failure = None
        try:
            with one_run():
                self._eager()
        except Exception as error:
            failure = self._shadow.failure(error)
        try:
            with one_run():
                self._cpu()
        except Exception as error:
            error.add_note("npujax.compare: this came from the reference run, on the CPU")
            raise
        from_results = failure or self._judge_results()
        self.run.finding = first_fault(self.run.ops) or from_results
        return failure is None

    def graph_against_eager(self) -> None:
        try:
            results = self._graph()
        except Exception as error:
            self.run.finding = self.run.finding or Finding("error", detail=f"{error!r}, in graph mode only")
            return
        for i, check in enumerate(self.run.outputs):
            if (x := results.get(check.name)) is not None:
                gap = self._measure(check.name, x, self._expected[check.name], x.dtype)
                self.run.outputs[i] = replace(check, graph=gap)
        if self.run.finding is None and (detail := self._graph_difference(results)) is not None:
            del results
            row = fusion.locate(self.run.ops, self._graph, self._graph_difference)
            self.run.finding = finding_at("graph", row, detail)


def attempt(program: Program, *, thorough: bool = True) -> Run:
    """Unless `thorough`, graph mode is left out once something has failed."""
    with tempfile.TemporaryFile() as file:
        trial = Trial(program, Spool(file))
        if trial.eager_against_cpu() and (thorough or trial.run.finding is None):
            trial.graph_against_eager()
        return trial.run
