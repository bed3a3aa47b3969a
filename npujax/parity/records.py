"""What a comparison finds. These hold numbers and names, never tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from npujax.parity.measures import EQUAL, FP16_MAX, Measures

if TYPE_CHECKING:
    from npujax.parity.remedy import Remedy

Status = Literal[
    "ok",
    "expected",  # Within the reduced precision that the cube unit gives an fp32 op.
    "random",
    "unchecked",
    "downstream",  # It has a bad result only because it was given one.
    "underflow",
    "clipped",  # A saturating chip replaced an inf or NaN that the CPU has too.
    "rescaled",  # An overflow in backward that a GradScaler was there to catch.
    "wrong",
    "overflow",
    "saturation",
    "nonfinite",
]
OUT_OF_RANGE = ("overflow", "saturation", "nonfinite")
FAULTS = ("wrong", *OUT_OF_RANGE)


@dataclass(frozen=True, slots=True)
class Site:
    """Where an op was called. A backward op has the site of its forward op."""

    module: str = ""
    file: str = ""
    line: int = 0
    source: str = ""
    backward: bool = False


@dataclass(slots=True)
class Row:
    """One op that the npu ran."""

    index: int
    op: str
    site: Site
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    status: Status = "ok"
    reference: str = "cpu"
    precision: str = "exact"
    limit: float = 0.0
    own: Measures = EQUAL
    accumulated: Measures = EQUAL
    peak: float = 0.0
    """The largest finite magnitude of the result in fp32, masks aside."""
    overflowed: int = 0
    underflowed: int = 0

    @property
    def headroom(self) -> float | None:
        """The factor by which the result could grow and still fit fp16."""
        return FP16_MAX / self.peak if self.peak else None


@dataclass(frozen=True, slots=True)
class Check:
    """An output, a gradient or a module's boundary, against the CPU's own run of the program."""

    name: str
    eager: Measures
    graph: Measures | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Finding:
    """Why a run failed."""

    kind: str
    """A row's status, or `drift`, `branch`, `graph` or `error`."""
    row: Row | None = None
    module: str = ""
    detail: str = ""


@dataclass
class Run:
    """All that was found on one chip."""

    chip: str
    ops: list[Row] = field(default_factory=list)
    outputs: list[Check] = field(default_factory=list)
    modules: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    finding: Finding | None = None
    remedy: Remedy | None = None


def finding_at(kind: str, row: Row | None, detail: str = "") -> Finding:
    return Finding(kind, row, row.site.module if row else "", detail)


def blame(row: Row, detail: str = "") -> Finding:
    return finding_at(row.status, row, detail)


def first_fault(rows: list[Row]) -> Finding | None:
    return next((blame(row) for row in rows if row.status in FAULTS), None)
