import pytest
import torch

import npujax
from against_cpu import assert_close, check

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@halves
def test_chains_are_bit_equal_to_the_cpu(mode, dtype):
    def chain(a, b, c):
        return ((a * b + c) / b - a) * c + a * a - b / c

    check(chain, *(torch.randn(3, 20000) * torch.tensor([[1], [30], [0.01]])).to(dtype), exact=True)


@halves
def test_numbers_round_where_the_cpu_rounds_them(mode, dtype):
    check(
        lambda x: (x + 0.1, x - 0.1, x * 0.1, x / 0.1, 3 / x, x == 0.1),
        torch.rand(4096).to(dtype),
        exact=True,
    )


@halves
def test_sums_and_products_accumulate_in_fp32(dtype):
    ones = torch.ones(8192, dtype=dtype).npu()
    assert ones.sum().item() == (ones[None] @ ones[:, None]).item() == 8192


def test_a_decomposed_op_rounds_once():
    x = torch.randn(4096).half()
    assert_close(torch.std(x.npu().view(-1, 8), 1), x.float().view(-1, 8).std(1).half())
    assert "float32" in str(npujax.explain(torch.exp, x.npu()))


def test_float_to_int_truncates_and_turns_nan_into_zero():
    x = torch.tensor([float("nan"), -1.9, 300.5]).npu()
    assert (x.int().tolist(), x.to(torch.uint8).tolist()) == ([0, -1, 300], [0, 255, 44])
