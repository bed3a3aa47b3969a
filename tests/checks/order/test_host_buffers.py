import copy
import pickle
import re

import numpy as np
import pytest
import torch

import npujax
from verdicts import hazards

npu = torch.npu
READS = {
    "tolist": lambda h: h.tolist(),
    "item": lambda h: h[0].item(),
    "numpy": lambda h: h.numpy().tolist(),
    "a numpy ufunc": lambda h: h.numpy()[:2] + 1,
    "a numpy element": lambda h: h.numpy()[:2][1],
    "cast": lambda h: h.to(torch.int32),
    "truth": lambda h: bool(h[0]),
    "asarray": np.asarray,
    "op": lambda h: 1 + h,
    "function": lambda h: torch.cat([h, h]),
    "print": repr,
    "pickle": pickle.dumps,
    "loop": lambda h: [float(x) for x in h],
    "write": lambda h: h.zero_(),
}


def download(how):
    x = torch.ones(4).npu() * 2
    if how == "to":
        return x.to("cpu", non_blocking=True)
    host = torch.empty(6, pin_memory=True)
    host[:4].copy_(x, non_blocking=True)
    return host


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("how", ["to", "copy_"])
def test_a_download_is_used_too_early(how, read, mode):
    assert hazards(lambda: READS[read](download(how))) == {"race.download"}


@pytest.mark.parametrize("read", READS)
def test_early_uses_are_seen_in_inference_mode(read):
    with torch.inference_mode():
        assert hazards(lambda: READS[read](download("to"))) == {"race.download"}
        assert not hazards(lambda: download("to").reshape(2, 2).flatten().contiguous().to("cpu").float())


def test_a_numpy_view_may_be_made_before_the_wait():
    def program():
        array = download("copy_").numpy()
        head, array[4:][:] = array[:4].reshape(2, 2), 7
        assert array[4:].tolist() == [7, 7]
        npu.synchronize()
        head += 1
        assert array.tolist() == [3, 3, 3, 3, 7, 7] and array[0] == 3 and array[[0, 5]].sum() == 10
        assert {type(x) for x in (array + 1, array.copy(), pickle.loads(pickle.dumps(array)))} == {np.ndarray}

    assert not hazards(program)


def test_a_buffer_that_numpy_rewrites_is_compared_even_if_the_program_drops_it():
    def program():
        (host := torch.ones(4).pin_memory()).npu(non_blocking=True)
        host.numpy()[:] = 3

    assert hazards(program) == {"race.upload"}


@pytest.mark.parametrize("wait", ["elapsed_time", "empty_cache"])
def test_calls_that_wait_on_a_card_without_saying_so(wait):
    def program():
        start, end = (npu.current_stream().record_event(npu.Event(enable_timing=True)) for _ in range(2))
        host = download("to")
        end.record()
        start.elapsed_time(end) if wait == "elapsed_time" else npu.empty_cache()
        assert host.tolist() == [2] * 4

    assert not hazards(program)


def test_parameters_and_subclasses_keep_their_classes():
    class Weight(torch.nn.Parameter):
        pass

    class Tagged(torch.Tensor):
        pass

    def program():
        (host := torch.ones(4).pin_memory()).npu(non_blocking=True)
        made = torch.nn.Parameter(host), Weight(host), host + torch.ones(4).as_subclass(Tagged)
        npu.synchronize()
        assert [type(x) for x in made] == [torch.nn.Parameter, Weight, Tagged]

    assert not hazards(program)


@pytest.mark.parametrize(
    "use", [lambda m: m(torch.ones(2)), copy.deepcopy, lambda m: pickle.dumps(m.state_dict())]
)
def test_an_offloaded_module_is_used_too_early(use):
    module = torch.nn.Linear(2, 2).npu()
    assert hazards(lambda: use(module.to("cpu", non_blocking=True))) == {"race.download"}
    assert type(module.weight) is torch.nn.Parameter and not hazards(lambda: use(module))


@pytest.mark.parametrize("swap", [False, True])
def test_a_module_goes_to_the_host_and_back_without_a_wait(swap):
    def program():
        module.to("cpu", non_blocking=True)
        assert type(torch.nn.Parameter(module.weight)) is torch.nn.Parameter
        module.to("npu", non_blocking=True)
        assert {type(x) for x in module.parameters()} == {torch.nn.Parameter}
        assert module.weight.tolist() == weight and module.weight.grad.tolist() == [[1, 1]] * 2

    module = torch.nn.Linear(2, 2).npu()
    module(torch.ones(2).npu()).sum().backward()
    weight = module.weight.tolist()
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        assert not hazards(program)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_what_is_sound_while_a_download_is_under_way():
    def program():
        host = download("copy_")
        assert (host.shape, len(host), host.is_pinned(), host[1:].dtype) == ((6,), 6, True, torch.float32)
        host[4:].fill_(1)
        assert type(torch.zeros_like(host)) is torch.Tensor and host[4:].tolist() == [1, 1]
        again, view = host[:4].npu(non_blocking=True), host[:2]
        npu.current_stream().record_event().synchronize()
        assert type(host) is type(view) is torch.Tensor and host[:4].tolist() == again.tolist() == [2] * 4

    assert not hazards(program)


def test_copies_that_a_card_makes_at_once():
    def program():
        pageable = torch.empty(2).copy_(x, non_blocking=True)
        strided = torch.empty(2, 2, pin_memory=True)[:, 0].copy_(x, non_blocking=True)
        pageable.npu(non_blocking=True)
        assert type(strided) is torch.Tensor and pageable.add_(1).tolist() == (strided + 1).tolist()

    x = torch.ones(2).npu()
    assert not hazards(program)


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("through", ["torch", "numpy", "an earlier view"])
def test_a_buffer_is_rewritten_during_its_upload(through, wait):
    def program():
        host = torch.ones(4).pin_memory()
        alias = {"torch": host, "numpy": host.numpy(), "an earlier view": host[:]}[through]
        x = host.npu(non_blocking=True)
        assert host.sum().item() == 4
        if wait:
            npu.current_stream().synchronize()
        alias[1] = 5
        assert x.tolist() == [1] * 4

    assert hazards(program) == (set() if wait else {"race.upload"})


def test_the_message_has_both_lines():
    host = torch.ones(4).pin_memory()
    host.npu(non_blocking=True)
    with npujax.configure(checks="strict"), pytest.raises(RuntimeError) as caught:
        host.fill_(2)
    line = npujax.findings()[0].line
    assert re.findall(r"test_host_buffers.py:(\d+)", str(caught.value)) == [str(line - 2), str(line)]
    assert host.tolist() == [1] * 4


def test_another_stream_uploads_what_is_still_being_downloaded():
    def program():
        host = download("to")
        with npu.stream(npu.Stream()):
            host.npu(non_blocking=True)

    assert hazards(program) == {"race.streams"}


@pytest.fixture
def sync_debug_mode():
    yield npu.set_sync_debug_mode
    npu.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.__setitem__(x > 0, x * 2),
        lambda x: torch.ones(2).npu(),
        lambda x: npu.current_stream().synchronize(),
    ],
)
def test_sync_debug_mode(wait, sync_debug_mode):
    x, pinned = torch.ones(2).npu(), torch.ones(2).pin_memory()
    sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing") as seen:
        wait(x)
    assert seen[0].filename == __file__
    sync_debug_mode(2)
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(x)
    (x * pinned.npu(non_blocking=True) + torch.tensor(2.0)).to("cpu", non_blocking=True)
    assert npu.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match="debug_mode must be"):
        sync_debug_mode("loud")
