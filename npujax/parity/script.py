"""`npujax compare`: checking each npu op of a script as it runs."""

from __future__ import annotations

import contextlib
import os
import runpy
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TextIO

from torch.optim.optimizer import register_optimizer_step_post_hook

from npujax.config import settings
from npujax.parity.records import FAULTS, Row, Run, blame, first_fault
from npujax.parity.report import Report, text
from npujax.parity.shadowing.shadow import Shadow
from npujax.parity.shadowing.sites import Sites


class Progress:
    """One line that is redrawn on a terminal. A log gets a new line now and then."""

    def __init__(self, out: TextIO) -> None:
        self._out, self._redraws = out, out.isatty()
        self._interval = 0.1 if self._redraws else 10.0
        self._start = self._shown = time.monotonic()
        self._faults = 0

    def __call__(self, row: Row) -> None:
        self._faults += row.status in FAULTS
        if (now := time.monotonic()) - self._shown < self._interval:
            return
        self._shown = now
        line = text.printable(
            f"npujax compare: {text.count(row.index + 1, 'op')} in {now - self._start:.0f} s, "
            f"{text.count(self._faults, 'fault')}, at {row.site.module or text.place(row.site)}"
        )
        width = shutil.get_terminal_size().columns - 1
        self._write(f"\x1b[K{line[:width]}\r" if self._redraws else f"{line}\n")

    def close(self) -> None:
        self._write("\x1b[K" * self._redraws)

    def _write(self, content: str) -> None:
        self._out.write(content)
        self._out.flush()


@contextlib.contextmanager
def _as_main(path: str, arguments: Sequence[str]) -> Iterator[None]:
    before = sys.argv, sys.path[:], os.getcwd(), sys.stdout, sys.stderr
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        yield
    finally:
        sys.argv, sys.path[:], directory, sys.stdout, sys.stderr = before
        os.chdir(directory)


def _execute(path: str) -> BaseException | None:
    """The exception that ended the script, which is shown as Python would show it."""
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        return None if stop.code in (None, 0) else stop
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return error
    return None


def check(path: str, arguments: Sequence[str]) -> tuple[Report, bool]:
    """The report, and whether the script ran to its end."""
    sites, progress = Sites({}), Progress(sys.stderr)
    shadow = Shadow(sites, on_row=progress)
    # Two training runs part ways whatever the device, so error accumulates within a step only.
    restart = register_optimizer_step_post_hook(lambda *_: shadow.twins.clear())
    with contextlib.closing(progress), _as_main(path, arguments), restart, sites.following(), shadow:
        error = _execute(os.path.abspath(path))
    run = Run(settings.current().chip.name, shadow.rows, finding=first_fault(shadow.rows))
    if run.finding is None and shadow.read_underflow is not None:
        run.finding = blame(shadow.read_underflow, "The script then read a value that this had ruined")
    if error is not None:
        failure = shadow.failure(error)
        if run.finding is not None:
            run.notes.append(f"The script then raised {failure.detail}")
        run.finding = run.finding or failure
    return Report([run]), error is None
