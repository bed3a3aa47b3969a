"""Ascend's switches, as views of `npujax.settings`."""

from __future__ import annotations

from typing import Any

from npujax import settings


class _Switch:
    def __init__(self, setting: str) -> None:
        self._setting = setting

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> bool:
        return getattr(settings.current(), self._setting)

    def __set__(self, instance: object, value: Any) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"{self._name} must be a bool, but got {value!r}")
        settings.Change(**{self._setting: value})


class _Config:
    allow_internal_format = _Switch("allow_internal_format")


class _Matmul:
    allow_hf32 = _Switch("matmul_hf32")


class _Conv:
    allow_hf32 = _Switch("conv_hf32")


config, matmul, conv = _Config(), _Matmul(), _Conv()


def set_compile_mode(jit_compile: bool = False) -> None:
    """Ascend's choice between its two kernel families. It does not select graph or eager mode."""
    if not isinstance(jit_compile, bool):
        raise TypeError(f"set_compile_mode: jit_compile must be a bool, but got {jit_compile!r}")
    settings.Change(jit_compile=jit_compile)


def is_jit_compile_false() -> bool:
    return not settings.current().jit_compile
