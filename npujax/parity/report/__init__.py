"""The result of a comparison."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from npujax.parity.records import Finding, Row, Run
from npujax.parity.remedy import Remedy
from npujax.parity.report import page, text

FORMAT_VERSION = 1
"""Of the JSON. Adding a key does not change it."""


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        return _plain(fields | {"headroom": x.headroom} if isinstance(x, Row) else fields)
    if isinstance(x, dict):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_plain(item) for item in x]
    return None if isinstance(x, float) and not math.isfinite(x) else x


def _deliver(content: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(content, encoding="utf-8", errors="backslashreplace")
    return content


class Report:
    """Print it for the verdict. `docs/compare.md` explains the rest."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs

    @property
    def _telling(self) -> Run:
        return next((run for run in self.runs if run.finding is not None), self.runs[0])

    @property
    def passed(self) -> bool:
        return self.finding is None

    @property
    def finding(self) -> Finding | None:
        """What went wrong on the first chip that failed."""
        return self._telling.finding

    @property
    def remedy(self) -> Remedy | None:
        """The modules to keep in fp32, if that cures `finding`."""
        return self._telling.remedy

    @property
    def verdict(self) -> str:
        return "\n\n".join(map(text.verdict, self.runs))

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.verdict, text.worst_ops(self._telling))))

    __repr__ = __str__

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as strict JSON, which is also written to `path` if there is one."""
        content = {"format_version": FORMAT_VERSION, "passed": self.passed, "verdict": self.verdict}
        return _deliver(json.dumps(content | {"runs": _plain(self.runs)}, allow_nan=False), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file, which is also written to `path` if there is one."""
        return _deliver(page.render(self.runs), path)
