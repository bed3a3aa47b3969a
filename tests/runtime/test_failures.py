"""Which thread hears of an error that depends on data."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from processes import python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def pick(index):
    return torch.arange(4.0).npu()[torch.tensor([index]).npu()]


def unrelated():
    return torch.ones(2).npu().sum().item()


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield lambda fn, *args: pool.submit(fn, *args).result()


@pytest.mark.parametrize("read", [unrelated, torch.npu.synchronize])
def test_an_error_waits_for_its_own_thread(elsewhere, read):
    pick(9)
    assert elsewhere(unrelated) == 2 and elsewhere(lambda: pick(3).item()) == 3
    elsewhere(torch.npu.synchronize)
    with pytest.raises(IndexError, match="index 9"):
        read()
    assert unrelated() == 2


def test_each_thread_gets_its_own_error_from_one_graph(elsewhere):
    elsewhere(pick, 7), pick(9)
    with pytest.raises(IndexError, match="index 9"):
        unrelated()
    with pytest.raises(IndexError, match="index 7"):
        elsewhere(unrelated)


def test_a_dependent_value_raises_in_any_thread_and_the_owner_still_hears(elsewhere):
    bad, weights = pick(9), torch.ones(1 << 15).npu()
    with pytest.raises(IndexError, match=r"has no value.*index 9"):
        elsewhere(lambda: (weights.add_(bad), bad + 1)[1].cpu())
    with pytest.raises(IndexError, match="index 9"):
        unrelated()
    assert weights.sum().item() == 1 << 15


def fail_and_end():
    thread = threading.Thread(target=pick, args=(9,), name="loader")
    thread.start()
    thread.join()


def test_the_error_of_an_ended_thread_warns_at_a_read_and_raises_at_a_synchronize():
    fail_and_end()
    with pytest.warns(RuntimeWarning, match=r"loader.*index 9"):
        assert unrelated() == 2
    fail_and_end()
    with pytest.raises(IndexError, match=r"(?s)index 9.*loader"):
        torch.npu.synchronize()


def test_an_error_that_no_read_follows_is_told_at_exit():
    code = (
        "import threading, torch; x = torch.tensor([9]).npu(); threading.Thread(target=lambda: x[x]).start()"
    )
    done = python("-c", code)
    assert done.returncode == 0 and "index 9 is out of bounds" in done.stderr, done.stderr
