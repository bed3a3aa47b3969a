"""Ascend facts as data. `docs/precision.md` gives the source of each profile's."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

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
    overflow: Literal["ieee", "saturate", "either"] = "either"
    hf32_bits: int | None = 11
    """Mantissa bits that the cube unit keeps of an fp32 operand in HF32 mode. None: no such mode."""
    cube_fp32: bool = True
    bf16: bool = True
    aclop: Literal["default", "optional", "absent"] = "optional"
    """Whether there are aclop kernels, which understand internal formats. Where they are the default, so are those."""
    precision_mode: str = "must_keep_origin_dtype"


_FIRST = Chip(
    *("Ascend910A", "910A", 102, 32 * GIB, 32, 0),
    overflow="saturate",
    hf32_bits=None,
    cube_fp32=False,
    bf16=False,
    aclop="default",
    precision_mode="allow_fp32_to_fp16",
)
DEFAULT = Chip("Ascend910B3", "910B", 223, 64 * GIB, 20, 40)
IDEAL = replace(DEFAULT, name="ideal", family="ideal", overflow="ieee", hf32_bits=None)
_950 = Chip("Ascend950DT_9582", "950", 260, 96 * GIB, 32, 64, overflow="ieee", hf32_bits=10, aclop="absent")

CHIPS = {
    chip.name: chip
    for chip in (
        _FIRST,
        replace(
            _FIRST,
            name="Ascend310P3",
            family="310P",
            soc_version=202,
            memory=24 * 10**9,
            cube_cores=8,
            vector_cores=7,
        ),
        Chip("Ascend910B1", "910B", 220, 64 * GIB, 24, 48),
        Chip("Ascend910B2", "910B", 221, 64 * GIB, 24, 48),
        DEFAULT,
        Chip("Ascend910B4", "910B", 224, 32 * GIB, 20, 40),
        Chip("Ascend910_9391", "910_93", 250, 64 * GIB, 24, 48),
        Chip("Ascend910_9392", "910_93", 251, 64 * GIB, 24, 48),
        Chip("Ascend910_9381", "910_93", 252, 64 * GIB, 24, 48),
        Chip("Ascend910_9382", "910_93", 253, 64 * GIB, 24, 48),
        Chip("Ascend910_9372", "910_93", 254, 64 * GIB, 20, 40),
        Chip("Ascend910_9362", "910_93", 255, 64 * GIB, 20, 40),
        Chip("Ascend910_9363", "910_93", 256, 32 * GIB, 20, 40),
        _950,
        replace(_950, name="Ascend950PR_9579", memory=128 * GIB, cube_cores=28, vector_cores=56),
        IDEAL,
    )
}
CHIPS |= {"Ascend910_93": CHIPS["Ascend910_9391"], "Ascend950": _950}

ASCEND = ("910A", "310P", "910B", "910_93", "950")


@dataclass(frozen=True)
class Refusal:
    """A kind of call that the card rejects. It applies if all of its conditions hold."""

    what: str
    accepts: str
    source: str
    ops: tuple[str, ...] = ()
    """None named: every op that computes, as opposed to moving data."""
    families: tuple[str, ...] = ASCEND
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By parameter name, or `*` for any tensor argument."""
    trait: str | None = None
    """Something else about the call, which `npujax.checks.refusals` can tell."""


_MATMULS = ("mm", "bmm", "addmm", "baddbmm")
_COMPLEX = ("complex64", "complex128")

REFUSALS = (
    Refusal(
        "a float64 matmul",
        "float16, bfloat16 and float32",
        "Ascend/pytorch, docs/zh/api/native_api/pytorch_2-13-0/torch.md",
        ops=_MATMULS,
        dtypes={"*": ("float64",)},
    ),
    Refusal(
        "repeat_interleave of float64",
        "bool, the integers, float16, bfloat16 and float32",
        "huggingface/diffusers, pull request 10820",
        ops=("repeat_interleave",),
        dtypes={"self": ("float64",)},
    ),
    Refusal(
        "to compute in bfloat16",
        "float16 and float32",
        "Ascend/pytorch, torch_npu/csrc/core/npu/NpuVariables.cpp",
        families=("910A", "310P"),
        dtypes={"*": ("bfloat16",)},
    ),
    Refusal(
        "to index a complex tensor with tensors",
        "real dtypes, so index torch.view_as_real(x) instead",
        "vllm-project/vllm-omni, issue 4911",
        ops=("index",),
        dtypes={"self": _COMPLEX},
    ),
    Refusal(
        "layer_norm with a float32 input and a bfloat16 weight",
        "a weight of the input's dtype, which autocast provides",
        "vllm-project/vllm-omni, pull request 6664",
        ops=("native_layer_norm",),
        dtypes={"input": ("float32",), "weight": ("bfloat16",)},
    ),
    Refusal(
        "a FRACTAL_NZ weight that has a dimension of 1",
        "such a weight in ND",
        "vllm-project/vllm-ascend, issue 10014",
        ops=("mm", "addmm"),
        families=("910B", "910_93", "950"),
        dtypes={"mat2": ("float16", "bfloat16")},
        trait="narrow NZ weight",
    ),
    Refusal(
        "a channels-last memory format",
        "torch.contiguous_format and torch.preserve_format",
        "Ascend/pytorch, torch_npu/csrc/aten/common/TensorFactories.cpp",
        ops=("empty", "empty_like", "clone", "_to_copy"),
        trait="channels last",
    ),
    Refusal(
        "to allocate a complex tensor while jit_compile is on",
        "it after torch.npu.set_compile_mode(jit_compile=False)",
        "Ascend/pytorch, torch_npu/csrc/aten/common/TensorFactories.cpp",
        ops=("empty", "empty_strided"),
        dtypes={"dtype": _COMPLEX},
        trait="jit",
    ),
    Refusal(
        "to keep float32 operands in the cube unit",
        "them with ACL_PRECISION_MODE allow_fp32_to_fp16 and a cube_math_type that allows float16",
        "hicann/ops-nn, matmul/mat_mul_v3/docs/aclnnMatmul.md",
        families=("910A", "310P"),
        dtypes={"*": ("float32",)},
        trait="fp32 cube math",
    ),
    Refusal(
        "an input in an internal format",
        "base formats, and internal ones in matmuls and copies to the host",
        "Ascend/op-plugin, torchnpugen/gen.py",
        families=("950",),
        trait="internal format outside a matmul",
    ),
)
