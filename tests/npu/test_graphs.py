"""`NPUGraph` with the host, with several streams, and with updates."""

import pytest
import torch
import torch_npu

import npujax
from against_cpu import assert_close
from verdicts import hazards

npu = torch.npu
attend = torch_npu.npu_fused_infer_attention_score
OPTIONS = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.125}


def captured(block, **options):
    with npu.graph(graph := npu.NPUGraph(), **options):
        results = block()
    return graph, results


def test_each_replay_reads_and_writes_the_pinned_buffers(mode):
    def block():
        doubled = given.npu(non_blocking=True) * 2
        taken[1:].copy_(doubled, non_blocking=True)
        return doubled + 1, (doubled * 2).to("cpu", non_blocking=True)

    given, taken = torch.ones(2).pin_memory(), torch.zeros(3).pin_memory()
    graph, (y, fresh) = captured(block)
    assert taken.tolist() == [0] * 3
    for value in (3, 5):
        given.fill_(value)
        graph.replay()
        npu.synchronize()
        assert (taken.tolist(), y[0].item(), fresh[0].item()) == (
            [0, 2 * value, 2 * value],
            2 * value + 1,
            4 * value,
        )
    assert not npujax.findings()
    assert hazards(lambda: (graph.replay(), taken.tolist())) == {"race.download"}


def nz():
    return torch_npu.npu_format_cast(torch.ones(16, 16).half().npu(), 29)


@pytest.mark.parametrize(
    ("block", "rule"),
    [
        (lambda x, host, packed: x.copy_(host), "wait"),
        (lambda x, host, packed: x.copy_(torch.ones(4), non_blocking=True), "wait"),
        (lambda x, host, packed: torch.tensor([1], device="npu"), "wait"),
        (lambda x, host, packed: x.cpu(), "wait"),
        (lambda x, host, packed: x[x > 0], "wait"),
        (lambda x, host, packed: x[[0, 1]], "wait"),
        (lambda x, host, packed: x.__setitem__(x > 0, x * 2), "wait"),
        (lambda x, host, packed: npu.current_stream().synchronize(), "wait"),
        (lambda x, host, packed: packed.copy_(torch.ones(16, 16).half().pin_memory(), True), "format"),
    ],
)
def test_what_a_capture_refuses(block, rule):
    x, host, packed = torch.ones(4).npu(), torch.ones(4).pin_memory(), nz()
    with pytest.raises(RuntimeError, match=f"being captured.*capture.{rule}"):
        captured(lambda: (x.add_(1), block(x, host, packed)))
    assert x.tolist() == [1] * 4 and npu.current_stream() == npu.default_stream()


def test_a_graph_that_draws_random_numbers_is_not_replayed_in_a_capture():
    x = torch.ones(4).npu()
    (plain, _), (random, _) = captured(lambda: x.add_(1)), captured(x.normal_)
    captured(plain.replay)[0].replay()
    with pytest.raises(RuntimeError, match=r"capture\.replay"):
        captured(random.replay)
    assert x.tolist() == [2] * 4


def test_what_a_capture_takes():
    def block():
        x[1] = 3
        return torch.where(x > 1, 0, x).masked_fill_(x > 2, 7) * torch.tensor(2.0) + torch.arange(
            2, device="npu"
        )

    x = torch.ones(2).npu()
    graph, y = captured(block)
    assert hazards(y.tolist) == {"memory.unwritten"}
    assert not hazards(lambda: (graph.replay(), y.tolist())) and y.tolist() == [2, 15]


def test_the_stream_of_a_capture():
    side = npu.Stream()
    assert captured(lambda: (npu.current_stream(), npu.is_current_stream_capturing()), stream=side)[1] == (
        side,
        True,
    )
    assert captured(npu.current_stream)[1] != npu.default_stream()
    with pytest.raises(RuntimeError, match="default stream"):
        npu.NPUGraph().capture_begin()
    assert not npu.is_current_stream_capturing()


@pytest.mark.parametrize(
    ("fork", "join", "rules"),
    [(True, True, set()), (True, False, {"capture.unjoined"}), (False, True, {"capture.outside"})],
)
def test_side_streams_in_a_capture(fork, join, rules):
    def block():
        if fork:
            side.wait_stream(npu.current_stream())
        with npu.stream(side):
            x.add_(1)
        if join:
            npu.current_stream().wait_stream(side)

    x, side = torch.ones(2).npu(), npu.Stream()
    assert hazards(lambda: captured(block)[0].replay()) == rules and x.tolist() == [2, 2]


class Served:
    """A graph with attention in a task group, as an inference server makes it."""

    def __init__(self):
        self.q, self.k = (torch.randn(1, 2, length, 64).half().npu() for length in (1, 32))
        self.out = [torch.empty_like(self.q), torch.empty(1, device="npu")]
        self.event, self.stream = npu.ExternalEvent(), npu.Stream()
        self.workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            self.q, self.k, self.k, **OPTIONS
        )
        self.graph, self.y = captured(self.block)

    def attend(self, length):
        options = OPTIONS | {"workspace": self.workspace, "out": self.out}
        attend.out(self.scaled, self.k, self.k, actual_seq_lengths_kv=[length], **options)

    def block(self):
        self.scaled, stream = self.q * 2, npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        npu.graph_task_group_begin(stream)
        self.attend(8)
        self.handle = npu.graph_task_group_end(stream)
        return self.out[0] + 1

    def update(self, length):
        with npu.stream(self.stream):
            npu.graph_task_update_begin(self.stream, self.handle)
            self.attend(length)
            npu.graph_task_update_end(self.stream)
            self.event.record(self.stream)

    def expected(self, length):
        return attend(self.q * 2, self.k, self.k, actual_seq_lengths_kv=[length], **OPTIONS)[0].cpu() + 1


@pytest.mark.parametrize("update_first", [True, False])
def test_a_task_group_is_updated_before_or_after_the_replay(update_first, mode):
    served, compiles = Served(), []
    assert isinstance(served.handle, torch_npu._C._NPUTaskGroupHandle)
    for length in (20, 5, 31):
        for step in [lambda length=length: served.update(length), served.graph.replay][
            :: 1 if update_first else -1
        ]:
            step()
        assert_close(served.y.cpu(), served.expected(length), exact=True)
        compiles.append(npujax.metrics().compiles)
    assert compiles[1] == compiles[2] and not npujax.findings()


def test_a_replay_whose_event_never_comes_would_hang():
    served = Served()
    assert hazards(lambda: (served.graph.replay(), served.y.cpu())) == {"capture.event"}
    assert_close(served.y.cpu(), served.expected(8), exact=True)


def test_an_update_that_comes_after_a_use_is_an_error_and_not_a_stale_value():
    served = Served()
    served.graph.replay()
    served.y * 2
    with pytest.raises(NotImplementedError, match="without this update"):
        served.update(20)


def test_auto_dispatch_capture_updates_each_attention_op():
    def block(first=8, second=8):
        y = attend(q, k, k, actual_seq_lengths_kv=[first], **OPTIONS)[0]
        lengths = torch.tensor([second], dtype=torch.int32)
        torch_npu._npu_paged_attention(y[:, :, 0], cache, cache, 2, 2, 0.125, table, lengths, out)
        return out * 2

    q, k, cache = (
        torch.randn(shape).half().npu() for shape in ((1, 2, 1, 64), (1, 2, 32, 64), (1, 128, 2, 64))
    )
    table, out = torch.zeros(1, 1).int().npu(), torch.empty(1, 2, 64).half().npu()
    graph, y = captured(block, auto_dispatch_capture=True)
    changes = [{"actual_seq_lengths_kv": [20]}, {"context_lens": torch.tensor([3], dtype=torch.int32)}]
    for given in (changes, [changes[0] | changes[1]]):
        graph.update(cpu_update_input=given)
        graph.replay()
        assert_close(y.cpu(), block(20, 3).cpu(), exact=True)
    assert not npujax.findings()
    with pytest.raises(RuntimeError, match="2 ops to update, but got 3"):
        graph.update([{}] * 3)
    with pytest.warns(UserWarning, match="no captured op takes lenghts"):
        graph.update([{"lenghts": [1]}])


def test_calls_out_of_place_say_so():
    stream = npu.Stream()
    for call, message in (
        (lambda: captured(lambda: None)[0].update([{}]), "auto_dispatch_capture=True"),
        (lambda: npu.graph_task_group_begin(stream), "not being captured"),
        (
            lambda: captured(lambda: npu.graph_task_group_end(stream), stream=stream),
            "no graph_task_group_begin",
        ),
        (lambda: captured(lambda: npu.graph_task_group_begin(stream), stream=stream), "has not ended"),
        (lambda: npu.graph_task_update_end(stream), "no graph_task_update_begin"),
        (lambda: captured(lambda: None, capture_error_mode="lax"), "capture_error_mode"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
