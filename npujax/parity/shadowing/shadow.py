"""Shadowing the npu's ops on the CPU, one op at a time."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.parity import measures
from npujax.parity.measures import Precision, dtype_name, is_inexact, measure, widened
from npujax.parity.records import FAULTS, OUT_OF_RANGE, Finding, Row, finding_at
from npujax.parity.shadowing.calls import Call, Interceptor, on_npu
from npujax.parity.shadowing.draws import Draws, random_state
from npujax.parity.shadowing.judge import FIRST_RESULT_ONLY, Judge, Verdict, inner_precision, is_finite, peak
from npujax.parity.shadowing.sites import Sites
from npujax.parity.shadowing.twins import History, Twins
from npujax.runtime.recorder import recorder
from npujax.tensor.formats import get_npu_format

_SEVERITY = ("ok", "expected", "downstream", "clipped", "underflow", *OUT_OF_RANGE, "wrong")
_MAX_DESCRIBED = 8


def _describe(tensors: Sequence[Tensor]) -> tuple[str, ...]:
    texts = [
        f"{dtype_name(x.dtype)}{list(x.shape)} {get_npu_format(x) if on_npu(x) else x.device.type}"
        for x in tensors[:_MAX_DESCRIBED]
    ]
    more = [f"and {len(tensors) - _MAX_DESCRIBED} more"] * (len(tensors) > _MAX_DESCRIBED)
    return tuple(map(sys.intern, texts + more))


def _dropout(mask: Tensor, p: float, values: Sequence[Tensor]) -> list[Tensor]:
    return [values[0] * mask * (1 / (1 - p) if p < 1 else 0.0), mask]


def _gained_nonfinite(actual: Tensor, shadow: Tensor) -> bool:
    return bool((~widened(actual).isfinite() & shadow.isfinite()).any())


def _severity(verdict: Verdict) -> tuple[int, float]:
    return _SEVERITY.index(verdict.status), verdict.own.error / (verdict.precision.op_limit or 1)


class Shadow(Interceptor):
    """Each op is repeated on the CPU twice: on the npu's inputs, and on their twins."""

    def __init__(
        self, sites: Sites, draws: Draws | None = None, on_row: Callable[[Row], None] | None = None
    ) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.twins = Twins()
        self.precision = measures.EXACT
        """The coarsest that any op had."""
        self.read_floats = False
        """Rounded values reached the host, where twins cannot follow them."""
        self.read_underflow: Row | None = None
        """The first op whose underflow ruined a value that the program then read."""
        self._sites, self._draws, self._on_row = sites, draws, on_row
        self._unscaled = 0
        self._raised: tuple[str, Row] | None = None

    def failure(self, error: BaseException) -> Finding:
        """The finding for an exception that ended the run, with its op if it came from one."""
        row = self._raised[1] if self._raised is not None and self._raised[0] == repr(error) else None
        return finding_at("error", row, f"{type(error).__name__}: {error}")

    def intercept(self, call: Call) -> Any:
        site = self._sites.here()
        if not call.computes_on_npu:
            if call.is_transfer and not recorder.capturing:
                self._note_read(call.tensors[-1])
            return call() if self._draws is None else self._draws.record_host(call)
        if call.name == "_amp_foreach_non_finite_check_and_unscale_":
            self._forgive_scaled_overflows()

        inputs = [x.cpu() if on_npu(x) else x for x in call.tensors]
        described = _describe(call.tensors)
        twins = [self.twins.read(x) for x in call.tensors]
        histories = [self.twins.history(x) for x in call.tensors]
        before = {id(x): self.twins.find(x) for x in call.targets}
        state = random_state(call, "npu")
        try:
            with recorder.observing() as runs:
                returned = call()
        except Exception as error:
            self._raised = repr(error), Row(len(self.rows), call.op.name(), site, described, (), "unchecked")
            raise
        drew = state != random_state(call, "npu")
        written = call.written(returned)
        results = [x.cpu() for x in written]
        if drew and self._draws is not None:
            self._draws.record(results[1:] if call.name == "native_dropout" else results)

        row = Row(len(self.rows), sys.intern(call.op.name()), site, described, _describe(written))
        self.rows.append(row)
        judge = self._judge(
            row, call, inputs, results, drew, inner_precision(call, (run.graph for run in runs))
        )
        upstream = max(histories, key=lambda h: (h.after_fault, h.error), default=History())
        outcomes = {} if judge is None else self._assess(row, judge, results, twins, upstream)
        for i, x in enumerate(written):
            if on_npu(x) and x.numel():
                values, history = outcomes.get(i, (None, History(row)))
                self.twins.write(x, values, history, before.get(id(x)))
        if self._on_row is not None:
            self._on_row(row)
        return returned

    def _judge(
        self, row: Row, call: Call, inputs: list[Tensor], results: list[Tensor], drew: bool, inner: Precision
    ) -> Judge | None:
        """With the first reference that can run the op."""
        references: dict[str, Callable[..., list[Tensor]]] = {"cpu": call.on_cpu, "ideal": call.on_ideal}
        if call.name == "npu_format_cast":
            references = {"cpu": lambda values: [values[0].clone()]}
        elif drew and call.name == "native_dropout":
            references = {"cpu": functools.partial(_dropout, results[1], call.args[1])}
        elif drew or call.name.startswith("as_strided"):  # The latter read storage beyond their inputs.
            references = {}
        for name, reference in references.items():
            with contextlib.suppress(Exception):
                judge = Judge(call, inputs, reference, inner)
                if len(judge.expected) >= len(results):
                    row.reference = name
                    return judge
        row.status, row.reference = "random" if drew else "unchecked", "none"
        self.precision = measures.coarsest(self.precision, *(measures.precision_of(x.dtype) for x in results))
        return None

    def _assess(
        self, row: Row, judge: Judge, results: list[Tensor], twins: list[Tensor | None], upstream: History
    ) -> dict[int, tuple[Tensor | None, History]]:
        """Fill in the row. Returns the twin and the history of each result."""
        call, shadows = judge.call, judge.expected
        if any(twin is not None for twin in twins):
            with contextlib.suppress(Exception):  # The twins may have chosen other indices or sizes.
                shadows = judge.reference([x if twin is None else twin for x, twin in zip(judge.wide, twins)])

        verdicts, outcomes = [], {}
        for i, actual in enumerate(results[: 1 if call.name in FIRST_RESULT_ONLY else None]):
            expected = judge.expected[i]
            if i and 0 in (actual.numel(), expected.numel()):  # Statistics that only one device saves.
                continue
            shadow = shadows[i] if shadows[i].shape == actual.shape else expected
            verdict, masks = judge.verdict(i, actual), judge.is_masked(shadow)
            accumulated = measure(actual, shadow, masks=masks)
            if verdict.status in OUT_OF_RANGE:
                if upstream.after_fault and peak(shadow, masks) < torch.finfo(actual.dtype).max:
                    verdict = verdict._replace(status="downstream")
            elif upstream.after_fault:
                own_fault = verdict.status == "wrong" and all(map(is_finite, judge.wide))
                if accumulated.l2 > verdict.precision.run_limit and not own_fault:
                    verdict = verdict._replace(status="downstream")
            elif accumulated.nonfinite and verdict.status != "wrong" and _gained_nonfinite(actual, shadow):
                verdict = verdict._replace(status="nonfinite")
            verdicts.append(verdict)

            dominates = accumulated.l2 > 2 * upstream.error
            inherited = upstream.origin is not None and (upstream.after_fault or not dominates)
            after_fault = verdict.status in FAULTS or (upstream.after_fault and accumulated.l2 > 0)
            history = History(row, upstream.origin if inherited else row, accumulated.l2, after_fault)
            same = accumulated is measures.EQUAL or shadow.shape != actual.shape
            outcomes[i] = None if same else shadow, history
            if not i or call.name.startswith("_foreach"):
                row.accumulated = max(accumulated, row.accumulated, key=lambda m: m.l2)
            row.peak = max(row.peak, peak(shadow, masks))
            self.precision = measures.coarsest(self.precision, verdict.precision)

        if verdicts:
            worst = max(verdicts, key=_severity)
            row.status, row.own = worst.status, worst.own
            row.precision, row.limit = worst.precision.name, worst.precision.op_limit
            row.overflowed = sum(verdict.overflowed for verdict in verdicts)
            row.underflowed = sum(verdict.underflowed for verdict in verdicts)
        return outcomes

    def _note_read(self, source: Tensor) -> None:
        history = self.twins.history(source)
        self.read_floats |= history.error > 0 and is_inexact(source.dtype)
        if history.error > 0.5 and history.origin is not None and history.origin.status == "underflow":
            self.read_underflow = self.read_underflow or history.origin

    def _forgive_scaled_overflows(self) -> None:
        """A GradScaler finds its scale by overflowing, and skips those steps."""
        for row in self.rows[self._unscaled :]:
            if row.site.backward and row.status in OUT_OF_RANGE:
                row.status = "rescaled"
        self._unscaled = len(self.rows)
