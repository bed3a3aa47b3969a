"""`torch_npu.testing.testcase`."""

from __future__ import annotations

import os
import random
import unittest
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import expecttest
import torch

from npujax.harness.common_utils import set_npu_device
from npujax.harness.tolerance import absolute_gap, relative_gap


def run_tests() -> None:
    unittest.main()


def _warnings_of(fn: Callable[[], Any]) -> list[warnings.WarningMessage]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fn()
    return caught


class TestCase(expecttest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def _expect_no(self, gap: str | None, message: str | None) -> None:
        if gap is not None:
            self.fail(f"{message}: {gap}" if message else gap)

    def _tolerance(self, prec: Any, message: str) -> tuple[Any, str]:
        """The message may stand in the tolerance's place."""
        if isinstance(prec, str):
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        self._expect_no(relative_gap(x, y, prec, prec16, auto_trans_dtype), message)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        prec, message = self._tolerance(prec, message)
        exact = self.exact_dtype if exact_dtype is None else exact_dtype
        self._expect_no(absolute_gap(x, y, prec, allow_inf, exact), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg or "", bool(allow_inf))

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: Any = None, message: str = ""
    ) -> None:
        prec, message = self._tolerance(prec, message)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            self.assertGreater(x.numel(), 0, message)
            x, y = x.cpu(), y.cpu().to(x.dtype)
            if x.shape == y.shape and torch.equal(x.isnan(), y.isnan()):
                largest = (x.double() - y.double()).nan_to_num().abs().max().item()
                self.assertGreaterEqual(largest, prec, message)
        elif absolute_gap(x, y, prec) is None:
            self._expect_no(f"{x!r} and {y!r} are equal", message)

    def assertTensorsSlowEqual(self, x: Any, y: Any, prec: float | None = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(obj is item for item in iterable), f"{obj!r} is not among the items")

    def assertWarns(self, call_fn: Callable[[], Any], msg: str = "") -> None:  # type: ignore[override]
        self.assertTrue(_warnings_of(call_fn), msg or "no warning was issued")

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        self.assertFalse(_warnings_of(call_fn), msg)
