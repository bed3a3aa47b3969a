"""Ascend facts as data. `docs/precision.md` gives the source of each."""

from __future__ import annotations

from dataclasses import dataclass, replace

GIB = 1 << 30
CANN_VERSION = "9.1.0"


@dataclass(frozen=True)
class Chip:
    name: str
    family: str
    soc_version: int
    memory: int
    cube_cores: int
    vector_cores: int
    hf32_bits: int | None = 11
    """Mantissa bits that the cube unit keeps of an fp32 operand in HF32 mode. None: no such mode."""


_910B3 = Chip("Ascend910B3", "910B", 223, 64 * GIB, 20, 40)
IDEAL = replace(_910B3, name="ideal", family="ideal", hf32_bits=None)
DEFAULT = _910B3
CHIPS = {chip.name: chip for chip in (_910B3, IDEAL)}
