"""Each way to get an npu tensor from an address gives a true alias, and the other ways a clear error."""

import copy

import pytest
import torch

from npujax.backend import private

ALIASES = {
    "dlpack protocol": lambda x: torch.from_dlpack(x[1:3]),
    "capsule": lambda x: torch.from_dlpack(torch.to_dlpack(x[1:3])),
    "asarray of a capsule": lambda x: torch.asarray(torch.to_dlpack(x[1:3])),
    "slice of a storage": lambda x: x.new().set_(x.untyped_storage()[4:12]),
    "slice of a slice": lambda x: x.new(x.untyped_storage()[4:][:8]),
    "offset in a slice": lambda x: x.new().set_(x.untyped_storage()[0:12], 1, [2]),
    "address": lambda x: x.new(private.storage_at(x.data_ptr() + 4, x.device, 8)),
}


@pytest.mark.parametrize("way", ALIASES)
@pytest.mark.parametrize("first_use", [torch.Tensor.cpu, torch.neg, torch.Tensor.zero_])
def test_writes_go_both_ways_and_the_alias_outlives_its_source(way, first_use):
    x = torch.arange(4.0).npu()
    first_use(alias := ALIASES[way](x))
    alias.fill_(7)
    assert x.add_(1).tolist() == [1, 8, 8, 4]
    del x
    assert alias.tolist() == [8, 8]


def test_dlpack_keeps_strides_copies_when_asked_and_takes_empty_tensors():
    x = torch.arange(6).view(2, 3).npu()
    assert torch.from_dlpack(x.t()).stride() == (1, 3) and torch.from_dlpack(x[:0]).sum() == 0
    assert torch.from_dlpack(x, copy=True).zero_().is_npu
    assert torch.from_dlpack(x, device="cpu").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_slice_of_a_storage_has_the_methods_of_one():
    whole = torch.UntypedStorage([1, 2, 3, 4], device="npu")
    part, kept = whole[1:3], copy.deepcopy(whole[1:3])
    part.fill_(9)[1] = 8
    assert (whole.tolist(), part.tolist(), kept.tolist()) == ([1, 9, 8, 4], [9, 8], [2, 3])


def test_a_lazy_clone_has_the_same_geometry_and_its_own_writes():
    x = torch.arange(4.0).npu()
    clone = x[1::2]._lazy_clone()
    x.add_(10), clone.neg_()
    assert (clone.tolist(), clone.stride(), x.tolist()) == ([-1, -3], (2,), [10, 11, 12, 13])
    w = x.requires_grad_()
    assert torch.autograd.grad(w._lazy_clone().sum(), w)[0].tolist() == [1] * 4


REFUSED = {
    "start at byte 1": lambda x: x.new(x.untyped_storage()[1:9]),
    "do not fit": lambda x: x.new().set_(x.untyped_storage()[4:12], 0, [3]),
    "not resizable": lambda x: x.untyped_storage()[4:12].resize_(4),
    "belong to no tensor": lambda x: x.new(private.storage_at(x.data_ptr() + 8, x.device, 16)),
    "_to_copy: .* no compressed sparse": lambda x: torch.eye(2).to_sparse_csr().npu(),
    "no compressed sparse": lambda x: torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="npu"),
    "no strided nested": lambda x: torch.nested.nested_tensor([x, x[:2]]) + 1,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_says_why(message):
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message](torch.arange(4.0).npu())
