"""The private torch calls that comparing rests on. `tests/compare/test_compare.py` exercises each."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "latest_node", "running_node", "unobserved", "without_function_modes"]

unobserved = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction


def latest_node() -> int:
    """The serial number of the autograd node that was made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The serial number of the autograd node whose backward is under way."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
