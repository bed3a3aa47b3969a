"""One launch of a kernel in Triton's interpreter. This file holds all that is private to Triton."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language import core  # noqa: F401  (The interpreter patches the language modules that it finds here.)
from triton.runtime import interpreter

from npujax.backend import private
from npujax.checks.order import launches
from npujax.checks.sites import thread
from npujax.compile import replay
from npujax.integrations.triton.memory import Memory
from npujax.runtime.fallbacks import announce
from npujax.runtime.recorder import recorder

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_numpy_dtype, _convert = functools.cache(interpreter._get_np_dtype), interpreter._convert_float


def _dtype(type_: Any) -> np.dtype:
    """The interpreter keeps bf16 as integers, and so adds and multiplies its bits."""
    if (scalar := type_.scalar).is_ptr():
        return np.dtype(np.uint64)
    return _BFLOAT16 if scalar.is_bf16() else _numpy_dtype(scalar)


def _convert_float(x: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """It also truncates to bf16, where a card rounds."""
    if {source, target} == {tl.float32, tl.bfloat16} and getattr(rounding, "name", "RTNE") == "RTNE":
        return x.astype(_dtype(target))
    return _convert(x, source, target, rounding)


def _arange(start: int, end: int, **options: Any) -> Any:
    """Blocks need not be powers of two, as vllm-ascend's tests of its sampler show."""
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end < 1 << 31):
        raise ValueError(f"arange takes two constants of int32 in rising order, but got {start} and {end}")
    numbers = interpreter.TensorHandle(np.arange(start, end, dtype=np.int32), tl.int32)
    return tl.tensor(numbers, tl.block_type(tl.int32, [end - start]))


@functools.cache
def _rewritten(fn: Any) -> Any:
    return interpreter.InterpretedFunction(fn).rewrite()


class _Grid(interpreter.GridExecutor):
    """It leaves the tensors where they are."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return args, kwargs

    def _restore_args_dev(self, *arguments: Any) -> None:
        pass


@contextlib.contextmanager
def _interpreting(memory: Memory) -> Iterator[None]:
    """Triton decides at import whether functions are compiled or interpreted. This decides for one launch."""
    changes: dict[str, Any] = {
        "_interpreter": memory,
        "_get_np_dtype": _dtype,
        "_convert_float": _convert_float,
    }
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.enter_context(patch.multiple(interpreter, **changes))
        call = lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)  # noqa: E731
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        stack.enter_context(patch.object(interpreter.TritonSemantic, "arange", staticmethod(_arange)))
        stack.enter_context(patch("triton._utils.is_power_of_two", lambda length: True))
        stack.callback(interpreter._patch_lang(_interpreting.__wrapped__).restore)  # type: ignore[attr-defined]
        yield


def _run(
    kernel: Any, grid: Any, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    name = f"triton::{kernel.fn.__name__}"
    with recorder.on(tensors[0].device.index):
        if (graph := replay.being_captured()) is not None:
            return graph.defer(
                launches.new_call(name), functools.partial(_run, kernel, grid, tensors, args, kwargs)
            )
        if not recorder.capturing:
            launches.pay_debts(launches.places_of(tensors))
        recorder.flush()  # Under torch.compile this raises, and the graph then runs op by op.
        announce(name, tensors)
        memory = Memory(interpreter._interpreter, [x.untyped_storage() for x in tensors])
        with launches.launch(thread.whole[0] if thread.whole else launches.new_call(name)):
            with _interpreting(memory):
                _Grid(_rewritten(kernel.fn), kernel.arg_names, grid, kernel.pre_run_hooks)(*args, **kwargs)
            memory.put_back()
        recorder.step()


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = (
        x.base if isinstance(x, triton.TensorWrapper) else x for x in private.tree_leaves((args, kwargs))
    )
    tensors = [x for x in given if isinstance(x, Tensor) and x.device.type == "npu"]
    _run(kernel, grid if callable(grid) else tuple(grid), tensors, args, kwargs)
