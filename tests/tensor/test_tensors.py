import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import npujax
from against_cpu import assert_close, check


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint16, torch.complex64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_round_trip(dtype, shape):
    x = (torch.rand(shape) * 5).to(dtype)
    on_npu = x.npu()
    assert type(on_npu) is torch.Tensor and on_npu.is_npu and on_npu.device == torch.device("npu:0")
    assert on_npu.dtype == dtype and on_npu.tolist() == x.tolist()


def test_int64_is_real(mode):
    check(lambda x: x * 3 + 1, torch.tensor([2**53 + 1, -(2**60)]), exact=True)


def test_host_buffers_are_never_shared():
    source = torch.zeros(4096)
    on_npu = source.npu()
    source.add_(1)
    on_npu.cpu().add_(2)
    npujax.physical(on_npu)[:] = 3
    assert not on_npu.cpu().any()


def test_promotion(mode):
    def mixed(i, h, d):
        return i * 0.5, i + h, h * d, i / i, i > 1.5, i + True, h + torch.tensor(2.0), (i > 0) * 2

    check(mixed, torch.tensor([1, 2], dtype=torch.int32), torch.rand(2).half(), torch.tensor(2.0).double())


def test_out_is_resized_and_cast(mode):
    x, out = torch.arange(6).reshape(2, 3).npu(), torch.empty(0).npu()
    assert torch.add(x, x, out=out) is out
    assert_close(out, torch.arange(6.0).reshape(2, 3) * 2)
    with pytest.warns(UserWarning, match="resized"):
        torch.mul(x[0], 2, out=out)
    assert out.tolist() == [0, 2, 4]


def test_ranges_fill_an_out_of_any_shape():
    check(lambda x: (torch.linspace(0, 3, 4, out=x[:, 1:]), x), torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "add.*same device.*cpu"),
        (lambda x: torch.ones(3).add_(x), RuntimeError, "same device"),
        (lambda x: x + x[:2], RuntimeError, "must match"),
        (lambda x: x.add_(x[:, None]), RuntimeError, "single memory location|broadcast shape"),
        (lambda x: x.long().mul_(0.5), RuntimeError, "can't be cast"),
        (lambda x: x.expand(2, 3).add_(1), RuntimeError, "single memory location"),
        (lambda x: x[1:].add_(x[:2]), RuntimeError, "single memory location"),
        (lambda x: x.half().fill_(1e9), RuntimeError, "without overflow"),
        (lambda x: x.to("npu:1"), RuntimeError, "npu:1"),
        (lambda x: x.as_strided([4], [1]), RuntimeError, "out of bounds"),
        (lambda x: x.new_empty(1 << 40), torch.OutOfMemoryError, "Tried to allocate"),
        (lambda x: x.expand(1 << 38, 3) + 1, torch.OutOfMemoryError, "out of memory"),
        (lambda x: x.resize_(1 << 40), torch.OutOfMemoryError, "out of memory"),
        (lambda x: x[None].to_sparse_csr(), NotImplementedError, "no compressed sparse"),
        (
            lambda x: torch.quantize_per_tensor(x.cpu(), 0.1, 0, torch.qint8).npu(),
            NotImplementedError,
            "quantised",
        ),
        (
            lambda x: torch.quantize_per_tensor_dynamic(x, torch.qint8, False),
            NotImplementedError,
            "quantised",
        ),
    ],
)
def test_bad_input_raises_at_the_call_and_loses_nothing(call, error, message):
    x = torch.tensor([1.0, 2.0, 3.0]).npu() * 2
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [2, 4, 6]


def test_printing():
    assert repr(torch.tensor([1.5, 2]).npu() * 2) == "tensor([3., 4.], device='npu:0')"
    assert "grad_fn=<MulBackward0>" in repr(torch.ones(2, device="npu", requires_grad=True) * 2)


def test_modules_keep_their_parameters_and_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    parameters = list(model.parameters())
    for move, device in ((model.npu, "npu"), (model.cpu, "cpu")):
        move()
        assert all(a is b and a.device.type == device for a, b in zip(parameters, model.parameters()))
        assert model[1].weight is model[0].weight


def saved(obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer, **options)
    return io.BytesIO(buffer.getvalue())


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda obj: torch.load(saved(obj)),
        # torch 2.16 reads its old format only if the file is trusted.
        lambda obj: torch.load(
            saved(obj, _use_new_zipfile_serialization=False), weights_only=torch.__version__ < "2.16"
        ),
    ],
)
def test_duplicates_keep_values_and_aliasing(duplicate):
    base = torch.arange(12.0).reshape(3, 4).npu().t() * 1
    flags = base > 4
    base2, row, flags2 = duplicate([base, base[1], flags])
    assert base2.is_npu and base2.stride() == base.stride()
    assert_close([base2, flags2], [base, flags], exact=True)
    row.zero_()
    assert base2[1].tolist() == [0, 0, 0] and base[1].tolist() == [1, 5, 9]


def test_pickle_and_map_location():
    x = torch.rand(3).bfloat16()
    assert_close(pickle.loads(pickle.dumps(x.npu())), x, exact=True)
    assert torch.load(saved(x.npu()), map_location="cpu").is_cpu
    assert torch.load(saved(x), map_location="npu").is_npu


def test_jax_exchange_is_by_value():
    x = torch.ones(1 << 15).npu() * 2
    array = npujax.to_jax(x)
    back = npujax.from_jax(array)
    for tensor in (x, back):
        assert tensor.add_(1)[0].item() == 3
    assert (np.asarray(array) == 2).all()
    assert npujax.to_jax(torch.tensor([2**40]).npu()).dtype == np.int64
    with pytest.raises(RuntimeError, match="to_jax: expected an npu tensor"):
        npujax.to_jax(torch.ones(1))
    with pytest.raises(TypeError, match="from_jax"):
        npujax.from_jax(np.ones(1))


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 3))


@pytest.mark.parametrize(("build", "optimizer"), [(mlp, torch.optim.Adam), (cnn, torch.optim.SGD)])
def test_training_follows_the_cpu(ideal, mode, build, optimizer):
    template = build()

    def train(images, labels):
        model = copy.deepcopy(template)
        steps = optimizer(model.parameters(), lr=0.01, weight_decay=0.1)
        model.to(images.device)
        losses = []
        for _ in range(5):
            steps.zero_grad()
            losses.append(nn.functional.cross_entropy(model(images), labels))
            losses[-1].backward()
            steps.step()
        assert losses[-1] < losses[0]
        return losses, model.state_dict()

    check(train, torch.randn(6, 1, 8, 8), torch.randint(3, (6,)))
