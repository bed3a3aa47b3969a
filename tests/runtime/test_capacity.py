import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import npujax
from against_cpu import assert_close, check
from counting import counted
from npujax.runtime import capacity, xla
from npujax.tensor.storage import storage_of


def grown(x, dim):
    """`x` on the npu with room to grow along `dim`, and with the worst that padding could hold."""
    head, tail = (part.npu() for part in x.split(x.shape[dim] - 1, dim))
    result = torch.cat([head, tail], dim)
    torch.npu.synchronize()
    value = storage_of(result).value
    array = np.full(value.data.array.shape, np.nan if x.is_floating_point() else 10**6).astype(
        value.type.dtype
    )
    array[tuple(map(slice, x.shape))] = x.numpy()
    value.data = capacity.Padded(xla.put(array, xla.device()), value.data.shape, value.data.axes)
    return result


def attend(x, **options):
    return F.scaled_dot_product_attention(x[:, -1:] * 2, x, x + 1, **options)


def ids(x):
    return (x[..., 0].abs() * 3).long() % 4


# Each takes a tensor of [2, growing, 4].
PADDED = {
    "pointwise": lambda x: (x.sin() * x[:, :1] + 2).where(x > 0, 0.0).half(),
    "sums": lambda x: (x.sum(1), x.sum(), x.sum(-1, keepdim=True), x.mean((0, 2)), x.cumsum(1)),
    "extremes": lambda x: (x.amax(1), x.min(), x.argmax(1), *x.min(1), (x > 9).any(), (x < 9).all(1)),
    "softmax": lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(2)),
    "products": lambda x: (x @ x.mT, x.mT @ x, F.linear(x[0], x[1, :3], x[0, 0, :3])),
    "attention": lambda x: (attend(x), attend(x, attn_mask=x[:, None, :, 0] > -1)),
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "views": lambda x: (x[:, -1] + 1, x[1, 1:] + 1, x.mT.contiguous(), x[None].expand(3, -1, -1, -1).clone()),
    "cat": lambda x: (torch.cat([x, x[:, :2], x[:, -1:]], 1), torch.cat([x, -x], 2), x.diff(1, 1, x[:, :1])),
    "lookups": lambda x: (F.embedding(ids(x), x[0, :4] + 0), x[0, -1][ids(x)], x[:, -1].gather(1, ids(x))),
    "positions": lambda x: (
        x[0, :, 0][ids(x)[0, :3] - 2],
        x[:, ids(x)[0, :3]],
        x.index_select(1, ids(x)[0, :3]),
    ),
    "scatter": lambda x: x[:, 0].scatter(1, ids(x), ids(x).float()),
    "factories": lambda x: torch.ones_like(x).tril() * torch.arange(x.shape[1], device=x.device)[:, None] + x,
    "division": lambda x: 7 // (ids(x) + 1),
    "layer norm": lambda x: F.layer_norm(x, [4]),
}
CROPPED = {
    "mean": lambda x: x.mean(1),
    "sort": lambda x: x.sort(1)[0] + x,
    "flip": lambda x: x.flip(1).sum(1),
    "merged axes": lambda x: (x.flatten() + 1, x.view(2, -1).sum(1)),
    "another dtype": lambda x: x.view(torch.int32) >> 20,
    "write": lambda x: x.clone().index_fill_(1, ids(x)[0, :2], 3).narrow(1, 1, 2).add_(1),
    "no dims": lambda x: (x > 0).any(()),
    "log softmax": lambda x: x.log_softmax(1),
}


@pytest.mark.parametrize("name", PADDED)
def test_a_longer_tensor_compiles_nothing_and_its_padding_reaches_no_result(name):
    for length in (11, 12, 13):
        on_npu = grown(x := torch.randn(2, length, 4), 1)
        with counted() as counts:
            assert_close(PADDED[name](on_npu), PADDED[name](x))
    assert counts["compiles"] == 0


@pytest.mark.parametrize("name", CROPPED)
def test_an_op_that_needs_the_true_length_gets_it(name):
    x = torch.randn(2, 11, 4)
    assert_close(CROPPED[name](grown(x, 1)), CROPPED[name](x))


@pytest.mark.parametrize("seed", range(12))
def test_any_view_of_a_padded_tensor_is_right(seed):
    choices = random.Random(seed)
    x = torch.randn([choices.randint(3, 5) for _ in range(3)])
    on_npu = grown(x, choices.randrange(3))

    def view(x, choices):
        for _ in range(3):
            dim = choices.randrange(x.ndim)
            start = choices.randrange(x.shape[dim]) * choices.randrange(2)
            x = choices.choice(
                [
                    x.transpose(dim, 0),
                    x.narrow(dim, start, choices.randint(1, x.shape[dim] - start)),
                    x.narrow(dim, start, x.shape[dim] - start),
                    x.unfold(dim, min(2, x.shape[dim]), 1),
                    x.reshape(-1, x.shape[-1]),
                    x[::2],
                ]
            )
        return x.cumsum(dim % x.ndim)

    seeds = range(seed * 6, seed * 6 + 6)
    assert_close(*([view(y, random.Random(s)) for s in seeds] for y in (on_npu, x)))


def decode(x, tokens):
    cache = x
    for _ in range(tokens):
        x = attend(cache := torch.cat([cache, x[:, -1:].tanh()], 1))
        x.sum().item()
    return x, cache


def test_decoding_compiles_once_for_each_capacity(mode):
    with counted() as counts:
        check(decode, torch.randn(2, 3, 5) / 4, 140)
    assert counts["compiles"] <= {"graph": 5, "eager": 24}[mode]


def test_a_cache_that_is_filled_in_place_compiles_once():
    def fill(x, cache):
        for n in range(2, 40):
            cache[:, n] = x
            x = attend(cache[:, : n + 1])[:, 0].tanh()
            x.sum().item()
        return x, cache

    with counted() as counts:
        check(fill, torch.randn(2, 5), torch.randn(2, 50, 5))
    assert counts["compiles"] <= 4


def test_a_fresh_mask_of_each_length_compiles_once_and_keeps_no_padding():
    with counted() as counts:
        for length in range(2, 30):
            mask = torch.ones(3, length, device="npu")
            assert mask.bool().all() and storage_of(mask).value.data.shape == npujax.to_jax(mask).shape
    assert counts["compiles"] == 1 and type(storage_of(mask).value.data) is not capacity.Padded


def test_an_index_into_the_padding_is_out_of_bounds():
    x = grown(torch.randn(5), 0)
    kept = x + 1
    with pytest.raises(IndexError, match=r"index 6 is out of bounds for dimension 0 with size 5"):
        x[torch.tensor([6]).npu()].cpu()
    assert_close(kept, x.cpu() + 1)


def test_padding_sets_no_overflow_flag():
    with npujax.configure(chip="Ascend910A"):
        x = grown(torch.randn(2, 5, 4).half(), 1)
        torch.npu.clear_npu_overflow_flag()
        results = x * 2, x.softmax(1), x.sum(2), x @ x.mT
        assert not torch.npu.get_npu_overflow_flag() and all(y.isfinite().all() for y in results)


def test_padding_cannot_be_seen_from_outside():
    x = torch.randn(2, 5)
    on_npu = grown(x, 1)
    for array in (npujax.to_jax(on_npu), npujax.physical(on_npu)):
        np.testing.assert_array_equal(array, x.numpy())
    assert on_npu.untyped_storage().nbytes() == 40
    assert "after give_room" in str(npujax.explain(torch.sum, on_npu))


def test_a_large_tensor_is_at_most_doubled():
    x = grown(torch.zeros(300_000, 3), 1)
    assert storage_of(x).value.data.array.shape == (300_000, 4)


def test_gradients_flow_through_a_growing_tensor():
    check(lambda x: decode(x, 3), torch.randn(2, 3, 5), grad=True)
