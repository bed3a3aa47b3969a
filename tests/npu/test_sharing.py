"""Tensors and events that go to other processes."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch_npu
from torch_npu.multiprocessing.reductions import rebuild_npu_event, rebuild_npu_tensor

import npujax
from processes import python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PROGRAM = """
import warnings
import torch, torch_npu, npujax

kept = []

def write(x):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        x.add_(1)
    return [each.filename for each in caught if "another process" in str(each.message)] == [__file__]

def keep(x): kept.append(x)
def write_kept(): return write(kept[-1])
def forget(): kept.clear()
def make(): return torch.arange(3.0).npu()
def is_kept(x): return x.is_set_to(kept[-1]), kept[-1].tolist()
def describe(x): return type(x), str(x.device), x.dtype, x.requires_grad, x.cpu().to_dense().tolist()
def are_views(a, b): return a.untyped_storage() is b.untyped_storage(), b.storage_offset(), b.stride()
def apply(model, x): return model(x).detach()
def wait(event): return event.wait(), event.query(), str(event.device)
def format_of(x): return int(torch_npu.get_npu_format(x)), x.tolist()

if __name__ == "__main__":
    with torch.multiprocessing.get_context("spawn").Pool(1, keep, [make()]) as pool:
        there = lambda fn, *args: pool.apply_async(fn, args).get(300)
        assert there(write_kept), "an argument of the process, which the pool holds"
        there(keep, first := make())
        assert there(write_kept) and write(first) and not write(first), "each side is told, once"
        assert there(is_kept, first) == (True, [2, 3, 4]), "it arrives in the same storage again"
        there(forget)
        assert not write(first), "the other side has let go"
        assert not write(there(make)), "the sender has forgotten it"

        x = torch.arange(6.0).view(2, 3).npu()
        kinds = [x.bfloat16().t(), x[:0], x.to("npu:1"), torch.nn.Parameter(x), (x * 1j).conj(), x.to_sparse()]
        for each in [*kinds, x.share_memory_()]:
            assert there(describe, each) == describe(each), each
        assert there(are_views, x, x[:, 1]) == (True, 1, (3,))
        model = torch.nn.Linear(3, 1).npu().share_memory()
        assert torch.equal(there(apply, model, x), model(x))
        assert there(wait, torch.npu.Event(interprocess=True)) == (None, True, "npu:0")
        with npujax.configure(checks="off"):
            assert there(format_of, x.half().npu_format_cast(29)) == (29, x.tolist())
        there(keep, last := make())
    assert not write(last), "the other side has been killed"

    loader = torch.utils.data.DataLoader(x, batch_size=2, num_workers=1, multiprocessing_context="spawn")
    assert [(write(batch), batch.tolist()) for batch in loader] == [(False, (x + 1).tolist())]
"""


def test_tensors_go_to_other_processes_and_a_write_that_is_not_shared_warns(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    done = python(str(script), ASCEND_RT_VISIBLE_DEVICES="0,1")
    assert done.returncode == 0, done.stderr


def test_a_write_warns_while_the_copy_is_on_its_way_and_as_an_error_changes_nothing():
    x = torch.ones(2).npu()
    message = ForkingPickler.dumps(x)
    with pytest.raises(RuntimeWarning, match="another process may still hold"):
        x[0] = 5
    assert pickle.loads(message).is_set_to(x) and x.add_(1).tolist() == [2, 2]


def test_the_rebuilders_take_what_the_reducers_give():
    x = torch.arange(4).npu()
    rebuild, args = torch.multiprocessing.reductions.reduce_tensor(x[1:])
    assert rebuild is rebuild_npu_tensor and args[6] == 0 and rebuild(*args).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="must come from"):
        rebuild(*args[:7], b"a card's handle", *args[8:])
    assert rebuild_npu_event("npu:0", torch.npu.Event(interprocess=True).ipc_handle()).query()
    with pytest.raises(RuntimeError, match="takes the result of"):
        rebuild_npu_event("npu:0", b"other")


def test_what_a_card_cannot_send_is_refused():
    x = torch.ones(2, 2).npu()
    received = pickle.loads(ForkingPickler.dumps(x + 1))
    refused = {
        "in FRACTAL_NZ": torch_npu.npu_format_cast(x, 29),
        "came from another process": received,
        "non-leaf": x.requires_grad_() * 2,
        "interprocess=True": torch.npu.Event(),
    }
    for message, each in refused.items():
        with pytest.raises(RuntimeError, match=message):
            ForkingPickler.dumps(each)
    with npujax.configure(chip="ideal"):
        assert pickle.loads(ForkingPickler.dumps(received)).tolist() == [[2, 2], [2, 2]]
