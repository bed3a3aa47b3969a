import unittest

import numpy as np
import pytest
import torch
import torch_npu
from torch_npu.testing import common_utils, decorator, testcase

case = testcase.TestCase()


def with_outliers(size, count, dtype=np.float32):
    x = np.ones(size, dtype)
    return x, np.where(np.arange(size) < count, 50, x).astype(dtype)


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (*with_outliers(10_000, 1), True),
        (*with_outliers(10_000, 2), False),
        (*with_outliers(1000, 1, np.float16), True),
        (*with_outliers(999, 1, np.float16), False),
        (np.float32([1e-6, 1e4]), np.float32([5e-5, 1e4 + 0.5]), False),  # Each passes only one criterion.
        (np.int32([100_000]), np.int32([100_005]), True),
        (np.float32([np.inf]), np.float32([np.inf]), False),
        (np.float32([np.nan, 1]), np.float32([np.nan, 1]), True),
        (np.float32([np.nan, 1]), np.float32([1, np.nan]), False),
        (np.float32([1]), np.float64([1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.complex64([1]), np.complex64([1]), False),
        (np.float32([]), np.float32([]), True),
        (1, 1.0, False),
        ([1, 2], [1], True),
        (torch.ones(2), [1, 1], True),
        (torch.ones(2), np.float32([1, 1]), False),
        (torch.tensor([np.inf]).bfloat16(), torch.tensor([np.inf]).bfloat16(), True),
        (torch.tensor([np.nan]).bfloat16(), torch.tensor([np.nan]).bfloat16(), False),
        (torch.tensor([True]), torch.tensor([False]), False),
    ],
)
def test_rtol_rule(x, y, passes):
    if passes:
        case.assertRtolEqual(x, y)
    else:
        with pytest.raises(AssertionError):
            case.assertRtolEqual(x, y)


def test_absolute_rule():
    case.assertEqual({"a": [torch.ones(2).npu(), "s"]}, {"a": [torch.ones(2).double() + 1e-6, "s"]})
    case.assertEqual(torch.tensor(np.inf), torch.tensor(np.inf), allow_inf=True)
    case.assertEqual(torch.tensor([1], dtype=torch.int8), torch.tensor([2], dtype=torch.int8))
    case.assertNotEqual(torch.ones(2).npu(), torch.zeros(2))
    for x, y in ((torch.tensor(np.inf),) * 2, (torch.tensor(1e6), 1e6 + 1), ([1], [1, 2]), ("a", "b")):
        with pytest.raises(AssertionError, match="mine"):
            case.assertEqual(x, y, "mine")


def test_inputs_and_decorators():
    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, 29, (3, 4)], 1, 2)
    assert torch.equal(on_cpu, on_npu.cpu()) and torch_npu.get_npu_format(on_npu) == 29
    assert common_utils.create_dtype_tensor((9,), torch.int64, no_zero=True)[1].dtype == torch.int32

    @decorator.instantiate_tests
    class Suite:
        @decorator.Dtypes(torch.half)
        @decorator.Formats(0, 3)
        @common_utils.SupportedDevices(["Ascend910B"])
        def test_x(self, device, dtype, npu_format):
            return device, dtype, npu_format

    assert Suite().test_x_float16_3() == ("npu", torch.half, 3) and not hasattr(Suite, "test_x")
    with pytest.raises(unittest.SkipTest):
        common_utils.SupportedDevices(["Ascend950"])(print)()


@pytest.mark.parametrize(("chip", "skipped"), [("Ascend910B", 0), ("Ascend950", 1)])
def test_a_whole_class_can_be_for_some_chips_only(chip, skipped):
    @common_utils.SupportedDevices([chip])
    class Suite(testcase.TestCase):
        def test_x(self):
            self.assertEqual(1, 1)

    result = Suite("test_x").run(unittest.TestResult())
    assert result.wasSuccessful() and (result.testsRun, len(result.skipped)) == (1, skipped)
