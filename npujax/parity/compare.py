"""`npujax.compare`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from npujax.config import settings
from npujax.config.notices import progress
from npujax.parity import remedy
from npujax.parity.records import OUT_OF_RANGE, Finding, Run
from npujax.parity.report import Report
from npujax.parity.runs.program import Program
from npujax.parity.runs.scout import next_fault
from npujax.parity.runs.trial import attempt
from npujax.runtime.recorder import recorder


def compare(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    grad: bool = False,
    chips: str | Iterable[str] | None = None,
) -> Report:
    """Run `fn(*args, **kwargs)` on the CPU in fp32, on the npu in eager mode and in graph mode, and compare.

    `fn` is a module or a function, and its tensors may be on either device: each run gets copies. `grad` adds
    a backward pass. `chips` names the chips to run on, by default the current one.
    """
    return examine(program_of(fn, args, kwargs, grad), chips)


def program_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, grad: bool) -> Program:
    if not callable(fn):
        raise TypeError(f"expected a function or a module to compare, but got {type(fn).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must map names to arguments, but got {type(kwargs).__name__}")
    return Program(fn, args, dict(kwargs or {}), grad)


def examine(program: Program, chips: str | Iterable[str] | None) -> Report:
    chips = settings.current().chip.name if chips is None else chips
    names = [chips] if isinstance(chips, str) else [*chips]
    if not names:
        raise ValueError("chips is empty: name at least one, or pass None for the current chip")
    for name in names:
        with settings.configure(chip=name):  # A bad name raises before any time is spent.
            pass
    was_flagged = recorder.overflow_flag(clear=False)
    try:
        return Report([_on_chip(program, name) for name in names])
    finally:
        recorder.overflow_flag(clear=not was_flagged)


def _on_chip(program: Program, chip: str) -> Run:
    with settings.configure(chip=chip):
        run = attempt(program)
        curable = run.finding is not None and remedy.is_curable(run.finding) and _has_half_ops(run)
        if run.finding is not None and curable and (paths := _callable_paths(program)):
            run.remedy = _cure(program, run.finding, paths)
    return run


def _cure(program: Program, finding: Finding, paths: set[str]) -> remedy.Remedy | None:
    trials = itertools.count(1)

    def try_out(cure: remedy.Remedy, sound_ops: int) -> Finding | None:
        progress(f"looking for a remedy, trial {next(trials)}")
        cured = replace(program, prepare=cure.apply)
        fault = next_fault(cured, sound_ops) if finding.kind in OUT_OF_RANGE else None
        return fault or attempt(cured, thorough=False).finding

    try:
        return remedy.search(finding, paths, try_out)
    finally:
        progress("")


def _has_half_ops(run: Run) -> bool:
    return any(row.precision in ("float16", "bfloat16") for row in run.ops)


def _callable_paths(program: Program) -> set[str]:
    """Of the program's one model. A ModuleList is never called, so no hook can cast for it."""
    model = program.instance("cpu").roots.get("")
    modules = () if model is None else model.named_modules()
    return {path for path, module in modules if type(module).forward is not nn.Module.forward}
