"""Warnings that Ascend gives once per process."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
