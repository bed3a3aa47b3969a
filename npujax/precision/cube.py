"""What the cube unit, which runs matmuls and convolutions, does to fp32 factors."""

from __future__ import annotations

from npujax.precision.policy import HF32, Precision, Step
from npujax.settings import Settings


def cube_steps(kind: Precision, settings: Settings) -> tuple[Step, ...]:
    allowed = {Precision.MATMUL: settings.matmul_hf32, Precision.CONV: settings.conv_hf32}.get(kind, False)
    return (HF32(settings.chip.hf32_bits),) if allowed and settings.chip.hf32_bits else ()
