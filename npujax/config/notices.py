"""Warnings that Ascend gives once per process, and what a person who is waiting at a terminal is told."""

import functools
import sys
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def at_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress(text: str) -> None:
    """Show a line in place of the last one. An empty text clears it."""
    if at_a_terminal():
        print("\r\x1b[K" + (text and f"npujax: {text}"), end="", file=sys.stderr, flush=True)
