"""Ascend's switches, as views of `npujax.config.settings`."""

from __future__ import annotations

import os
import warnings
from typing import Any

from npujax.config import settings
from npujax.config.settings import CubeMathType


def _set(name: str, value: Any) -> None:
    chip = settings.current().chip
    if value and name in settings.NEED_ACLOP and chip.aclop == "absent":
        warnings.warn(f"{chip.name} does not support {name}=True, so it stays off", stacklevel=3)
    else:
        settings.Change(**{name: value})


class _Switch:
    def __init__(self, setting: str, kind: type | None = None) -> None:
        self._setting, self._kind = setting, kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(settings.current(), self._setting)

    def __set__(self, instance: object, value: Any) -> None:
        if self._kind is not None and not isinstance(value, self._kind):
            raise TypeError(f"{self._name} must be a {self._kind.__name__}, but got {type(value).__name__}")
        _set(self._setting, bool(value) if self._kind is None else value)


class _Config:
    allow_internal_format = _Switch("allow_internal_format")


class _Matmul:
    allow_hf32 = _Switch("matmul_hf32", bool)
    cube_math_type = _Switch("cube_math_type", CubeMathType)


class _Conv:
    allow_hf32 = _Switch("conv_hf32", bool)


config, matmul, conv = _Config(), _Matmul(), _Conv()

_ENABLE = {"enable": True, "disable": False}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "ACL_PRECISION_MODE": (
        "precision_mode",
        {m: m for m in ("allow_fp32_to_fp16", "must_keep_origin_dtype")},
    ),
    "ALLOW_CONV_HF32": ("conv_hf32", _ENABLE),
    "ALLOW_MATMUL_HF32": ("matmul_hf32", _ENABLE),
    "ALLOW_INTERNAL_FORMAT": ("allow_internal_format", _ENABLE),
    "MM_BMM_ND_ENABLE": ("matmul_nd", _ENABLE),
    "jitCompile": ("jit_compile", _ENABLE),
}
_COMPATIBLE = "TORCH_NPU_USE_COMPATIBLE_IMPL"
_unmodelled: dict[str, str] = {}


def set_option(option: dict[str, Any]) -> None:
    """Options other than those that decide a value or a format only tune the card, and do nothing here."""
    if not isinstance(option, dict):
        raise TypeError(f"set_option takes a dict, but got {type(option).__name__}")
    modelled = {name: str(value) for name, value in option.items() if name in _OPTIONS}
    for name, text in modelled.items():
        if text not in _OPTIONS[name][1]:
            raise ValueError(f"value of {name} should be in {list(_OPTIONS[name][1])}, but got {text}")
    for name, text in modelled.items():
        _set(_OPTIONS[name][0], _OPTIONS[name][1][text])
    _unmodelled.update({name: str(value) for name, value in option.items() if name not in _OPTIONS})


def get_option(name: str) -> bytes | None:
    if name not in _OPTIONS:
        return _unmodelled[name].encode() if name in _unmodelled else None
    setting, values = _OPTIONS[name]
    return next(
        text for text, value in values.items() if value == getattr(settings.current(), setting)
    ).encode()


def use_compatible_impl(is_enable: bool) -> None:
    """On a card, selects kernels that follow torch more closely. Those here always do."""
    set_option({_COMPATIBLE: int(bool(is_enable))})


def are_compatible_impl_enabled() -> bool:
    return _unmodelled.get(_COMPATIBLE, os.environ.get(_COMPATIBLE)) == "1"


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _set("matmul_nd", bool(is_nd))


def get_mm_bmm_format_nd() -> bool:
    return settings.current().matmul_nd


def set_compile_mode(jit_compile: bool = False) -> None:
    """Ascend's choice between its two kernel families. It does not select graph or eager mode."""
    _set("jit_compile", bool(jit_compile))


def is_jit_compile_false() -> bool:
    return not settings.current().jit_compile
