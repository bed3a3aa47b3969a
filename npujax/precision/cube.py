"""What the cube unit, which runs matmuls and convolutions, does to fp32 factors."""

from __future__ import annotations

import numpy as np

from npujax.config import chips
from npujax.config.settings import CubeMathType, Settings
from npujax.precision.policy import FLOAT32, HF32, SATURATE, Precision, Step

_DERIVED = {
    # (HF32 allowed, fp16 allowed)
    (False, False): CubeMathType.KEEP_DTYPE,
    (True, True): CubeMathType.ALLOW_FP32_DOWN_PRECISION,
    (False, True): CubeMathType.USE_FP16,
    (True, False): CubeMathType.USE_HF32,
}


def _math_type(kind: Precision, settings: Settings) -> CubeMathType | None:
    if kind not in (Precision.MATMUL, Precision.CONV) or settings.chip is chips.IDEAL:
        return None
    if kind is Precision.MATMUL and settings.cube_math_type is not None:
        return settings.cube_math_type
    hf32 = settings.matmul_hf32 if kind is Precision.MATMUL else settings.conv_hf32
    return _DERIVED[hf32, settings.precision_mode == "allow_fp32_to_fp16"]


def needs_fp32_cube(kind: Precision, settings: Settings) -> bool:
    return _math_type(kind, settings) in (CubeMathType.KEEP_DTYPE, CubeMathType.USE_HF32)


def cube_steps(kind: Precision, settings: Settings) -> tuple[Step, ...]:
    math_type, chip = _math_type(kind, settings), settings.chip
    if math_type is None:
        return ()
    if math_type is CubeMathType.USE_FP16 or not chip.cube_fp32:
        return (np.dtype(np.float16), *[SATURATE] * settings.saturate, FLOAT32)
    rounds = math_type in (CubeMathType.ALLOW_FP32_DOWN_PRECISION, CubeMathType.USE_HF32)
    return (HF32(chip.hf32_bits),) if rounds and chip.hf32_bits else ()
