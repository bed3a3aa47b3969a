import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from against_cpu import assert_close


def draw(generator=None):
    return torch.rand(4, device="npu", generator=generator).tolist()


def test_a_generator_gives_the_default_stream_of_its_seed_and_disturbs_no_other():
    torch.manual_seed(7)
    states = torch.get_rng_state(), torch.npu.get_rng_state()
    generator = torch.Generator(device="npu").manual_seed(7)
    own = [draw(generator), draw(generator)]
    assert torch.npu.get_rng_state().equal(states[1])
    assert own == [draw(), draw()] and own[0] != own[1]
    assert torch.get_rng_state().equal(states[0])
    assert isinstance(generator, torch.Generator) and generator.device == torch.device("npu:0")
    assert generator.get_state().equal(torch.npu.default_generators[0].get_state())


def test_a_generators_state_can_be_copied():
    generator = torch.Generator("npu").manual_seed(-1)
    draw(generator)
    copies = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator.clone_state()]
    with pytest.raises(RuntimeError, match="16-byte"):
        generator.set_state(torch.get_rng_state())
    assert [draw(generator)] * 3 == [draw(other) for other in copies]


def test_cpu_generators_are_torchs_own():
    assert type(torch.Generator()) is type(torch.Generator("cpu")) is torch._C.Generator


def test_fork_rng():
    with torch.random.fork_rng(device_type="npu"):
        inside = draw()
    assert inside == draw()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_its_dropout_mask(reentrant):
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_close(x.grad, 2 * y, exact=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_error_in_a_recomputation_is_an_ordinary_one(reentrant):
    once = iter([2])
    x = torch.ones(2, device="npu", requires_grad=True)
    y = checkpoint(lambda x: (x * {2: 2}[next(once, 0)]).sin(), x, use_reentrant=reentrant)
    with pytest.raises(KeyError):
        y.sum().backward()
    assert (x + 1).tolist() == [2, 2]
