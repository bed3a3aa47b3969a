import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import npujax
from against_cpu import assert_close, check

small = st.integers(0, 11)


def axis(t, i):
    return i % t.ndim


VIEWS = {
    "transpose": lambda t, i, j: t.transpose(axis(t, i), axis(t, j)),
    "select": lambda t, i, j: t.select(axis(t, i), j % t.shape[axis(t, i)])[None],
    "slice": lambda t, i, j: t[
        (slice(None),) * axis(t, i) + (slice(j % t.shape[axis(t, i)], None, 1 + i % 3),)
    ],
    "narrow": lambda t, i, j: t.narrow(axis(t, i), 0, 1 + j % t.shape[axis(t, i)]),
    "diagonal": lambda t, i, j: t[None].diagonal(0, -1, -2),
    "reshape": lambda t, i, j: t.reshape(1, -1),
    "compute": lambda t, i, j: t + j,
}
WRITES = {
    "add_": lambda t, i, j: t.add_(j),
    "fill_": lambda t, i, j: t.fill_(j),
    "copy_": lambda t, i, j: t.copy_(torch.arange(t.shape[-1]) + j),
    "out": lambda t, i, j: torch.mul(t.clone(), 2, out=t),
    "read": lambda t, i, j: t.cpu(),
}
steps = st.lists(st.tuples(st.sampled_from([*VIEWS, *WRITES]), small, small, small), min_size=3, max_size=12)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(steps, st.sampled_from([-1, 3, 29]))
def test_random_programs_of_views_and_writes(mode, program, format_):
    def run(base):
        tensors = [base.npu_format_cast(format_) if base.is_npu and format_ != -1 else base]
        for name, which, i, j in program:
            result = {**VIEWS, **WRITES}[name](tensors[~(which % len(tensors))], i, j)
            tensors += [result] * (name in VIEWS)
        return tensors

    check(run, torch.arange(60.0).reshape(3, 4, 5), exact=True)


def reaches_the_whole_storage(x):
    return x[2:4].as_strided([3, 3], [2, 1], 0)


def late_write_reaches_the_base(x):
    view = x[1::2]
    x.sum().item()
    view.mul_(2)
    return x


def rebinding_data_spares_old_views(x):
    view = x[:2]
    x.data = x * 10
    x.add_(1)
    return x, view


def views_follow_a_growing_storage(x):
    view = x[:4]
    x.resize_(4, 4)[0] = 7
    return view, x[:2]


def writes_through_other_dtypes(x):
    x.view(torch.int32)[1] += 1
    x.view(torch.uint8)[3] = 64
    torch.view_as_complex(x.view(4, 2)).conj().imag.neg_()
    return x, x[:6].view(torch.int64)


def overlapping_windows(x):
    return x.unfold(0, 3, 2), x[:1].expand(2, 3), x[:0]


@pytest.mark.parametrize(
    "program",
    [
        reaches_the_whole_storage,
        late_write_reaches_the_base,
        rebinding_data_spares_old_views,
        views_follow_a_growing_storage,
        writes_through_other_dtypes,
        overlapping_windows,
    ],
)
def test_aliasing(mode, program):
    check(program, torch.arange(8.0), exact=True)


def test_gradients_flow_through_views_and_writes(mode):
    def program(x):
        y = x * 2
        y[0].mul_(x[1])
        return y.t()[1:]

    check(program, torch.rand(2, 3), grad=True)


def test_cpu_indices_and_sources():
    x = torch.zeros(3, 2).npu().copy_(torch.tensor([1, 2]))
    x[torch.tensor([0])] = 5.0
    assert_close(x[torch.tensor([0, 2])], torch.tensor([[5.0, 5], [1, 2]]))


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x.diagonal(), lambda x: x[:, 3]]
)
def test_views_are_read_without_a_gather(view):
    assert "gather" not in str(npujax.explain(lambda x: view(x) + 1, torch.rand(4, 5).npu()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("held", [torch.int16, None])
def test_a_write_through_a_narrow_float_leaves_the_other_bytes_alone(dtype, held):
    numbers = torch.tensor([-2, -3, -259, 5], dtype=torch.int16)  # The first three look like NaNs.
    x = numbers.view(held or dtype).npu()
    x.view(dtype)[-2 // dtype.itemsize :].zero_()
    assert x.view(torch.int16).tolist() == [-2, -3, -259, 0]


def test_a_checked_write_of_halves_needs_no_second_run():
    x, index = torch.ones(2).half().npu(), torch.tensor([0]).npu()
    assert x.index_fill_(0, index, 5).mul_(2).float().half().tolist() == [10, 2]
    assert torch.ones(2).npu().index_fill_(0, index, 5).half().tolist() == [5, 1]


def test_a_write_does_not_overwrite_its_own_source_before_reading_it():
    def shift(x):
        column = x[..., 1:].add_(1)
        column.copy_(x.view(-1)[53:121].view(column.shape).clone())
        return x

    check(shift, torch.arange(136, dtype=torch.int32).view(1, 17, 4, 2), exact=True)
