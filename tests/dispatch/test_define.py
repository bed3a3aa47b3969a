"""The three ways to define an op. All that these ops need stands in this file."""

import jax.numpy as jnp
import pytest
import torch
import torch_npu

from against_cpu import assert_close, check
from npujax.lowering.registry import Lowering, lowering

torch.npu.init()

from npujax.dispatch import catalogue, define, routes  # noqa: E402


def _check_limit(limit):
    if limit <= 0:
        raise ValueError("limit must be positive")


@lowering(
    schema="defined::soft_cap(Tensor self, float limit, int mode=0, int tile=0) -> Tensor",
    check=_check_limit,
    grad=True,
    runtime=("limit",),
    ignores={"tile": "it only tunes"},
    forms=("defined::soft_cap_(Tensor(a!) self, float limit, int mode=0, int tile=0) -> Tensor(a!)",),
)
def soft_cap(x, limit):
    return limit * jnp.tanh(x / limit)


@define.composite(schema="defined::capped_sum(Tensor self, Tensor other, bool exact=True) -> Tensor")
def capped_sum(x, other):
    return torch.ops.defined.soft_cap(x + other, 2.0)


@define.host(schema="defined::positives(Tensor self) -> Tensor")
def positives(x):
    return x.sort(descending=True).values[: int((x > 0).sum())].clone()


ops = torch.ops.defined


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lowering_brings_its_gradient_and_its_forms(compiled):
    def fn(x):
        return ops.soft_cap_(ops.soft_cap(x, 3.0, tile=4), 2.0)

    fn = torch.compile(fn, backend="npu", fullgraph=True) if compiled else fn
    check(lambda x: fn(x) if x.is_npu else 2 * (1.5 * (x / 3).tanh()).tanh(), torch.randn(5), grad=True)


def test_the_check_sees_every_call():
    x = torch.ones(2).npu()
    ops.soft_cap(x, 1.0)
    with pytest.raises(ValueError, match="positive"):
        ops.soft_cap_(x, -1.0)
    assert x.tolist() == [1, 1]


def test_a_composite_and_a_host_op():
    x = torch.tensor([1.0, -2.0, 3.0])
    assert_close(ops.capped_sum(x.npu(), x.npu()), 2 * x.tanh())
    assert ops.positives(x.npu()).tolist() == [3, 1]


def test_no_argument_is_dropped():
    x = torch.ones(2).npu()
    with pytest.raises(NotImplementedError, match="soft_cap: npujax does not implement mode"):
        ops.soft_cap(x, 1.0, 1)
    with pytest.raises(NotImplementedError, match="capped_sum: npujax does not implement exact"):
        ops.capped_sum(x, x, False)
    q = torch.ones(1, 1, 2, 2).npu()
    with pytest.raises(NotImplementedError, match="key_transpose"):
        torch_npu.npu_fused_attention_score(q, q, q, q, 1.0, 1.0, key_transpose=True)
    for make in (
        torch_npu.empty_with_format,
        lambda size, **o: torch_npu.npu_dropout_gen_mask(size, 0.5, **o),
    ):
        with pytest.raises(RuntimeError, match="can be pinned"):
            make([2], device="npu", pin_memory=True)
        with pytest.raises(NotImplementedError, match="sparse"):
            make([2], device="npu", layout=torch.sparse_coo)
    assert (
        x.data_ptr()
        and torch_npu.empty_with_format([2], base_addr_aligned_kb=2048).data_ptr() % (2 << 20) == 0
    )


def test_every_ignored_argument_has_a_reason():
    ignored = [(op, *item) for op, definition in routes.ROUTES.items() for item in definition.ignores.items()]
    assert len(ignored) > 30 and all(reason for _, _, reason in ignored)


def test_torchs_own_ops_take_no_gradient():
    with pytest.raises(ValueError, match="backward ops"):
        Lowering.of(soft_cap, grad=True)


def test_the_catalogue_tells_each_route():
    rows = {row.name: row for row in catalogue.catalogue()}
    only_raise = (
        "quantize_per_tensor_dynamic",
        "quantize_per_tensor_dynamic.out",
        "_to_sparse_csr",
        "to_sparse_csr",
        "_nested_tensor_from_mask",
    )
    assert {rows[f"aten::{name}"].route for name in only_raise} == {"refused"}
    assert {rows[name].route for name in ("aten::native_layer_norm", "npu::npu_scatter_nd_update_")} == {
        "lowered"
    }
    assert rows["aten::nonzero"].note == "a host op"
