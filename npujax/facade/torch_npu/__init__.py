"""Ascend's names for what npujax provides. This is npujax's stand-in, not Huawei's package."""

import importlib
import importlib.util
import sys
from typing import Any

import torch

from npujax import npu
from npujax.backend import lifecycle as _lifecycle
from npujax.config.dtype_codes import ASCEND_CODES
from npujax.formats.ids import Format
from npujax.npu.paths import offer as _offer
from npujax.npu.refusals import obfuscation_calculate, obfuscation_finalize, obfuscation_initialize
from npujax.npu.utils import _erase_stream as erase_stream
from npujax.npu.utils import npu_alloc_float_status, npu_clear_float_status, npu_get_float_status
from npujax.tensor.formats import (
    empty_with_format,
    get_npu_format,
    get_storage_size,
    npu_format_cast,
    npu_format_cast_,
)
from torch_npu import _paths

__version__ = torch.__version__.partition("+")[0]

_lifecycle.requested.reach()

for _name, _module in list(sys.modules.items()):
    if f"{_name}.".startswith("npujax.npu."):
        sys.modules[_name.replace("npujax", "torch_npu", 1)] = _module
_offer(__name__, _paths.PATHS)


def __getattr__(name: str) -> Any:
    if name in ASCEND_CODES:
        return ASCEND_CODES[name]
    if name in _paths.LATE:
        return getattr(importlib.import_module(_paths.LATE[name]), name)
    if not name.startswith("__"):
        if importlib.util.find_spec(f"{__name__}.{name}") is not None:
            return importlib.import_module(f"{__name__}.{name}")
        if name in ("npu_apply_adam", "npu_apply_adam_w", "npu_bert_apply_adam"):
            _lifecycle.loaded.reach()
            return getattr(importlib.import_module("npujax.ops.ascend_adam"), name)
        for ops in (torch.ops.npu, torch.ops.atb):
            if hasattr(ops, name):
                return getattr(ops, name)
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")
