import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu
from torch_npu import profiler


def test_a_scheduled_trace_has_ops_ranges_and_runs(tmp_path):
    x = torch.ones(2).npu()
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        record_shapes=True,
    ) as recording:
        for op in (torch.sin, torch.cos, torch.tanh):
            mark = torch_npu.npu.mstx.range_start('a "range"')
            x = op(x)
            torch_npu.npu.mstx.range_end(mark)
            recording.step()
    (trace,) = tmp_path.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"aten::tanh", "npujax::execute"} <= names and "aten::cos" not in names
    assert "a 'range'" in names


def test_a_worker_name_is_not_a_path():
    with pytest.raises(ValueError, match="folder's name"):
        profiler.tensorboard_trace_handler(".", "../elsewhere")


@pytest.mark.parametrize("names", ["CPU", "NPU", "CPU NPU", ""])
def test_runs_are_shown_only_if_the_npu_is_profiled(names):
    with profiler.profile(
        activities=[profiler.ProfilerActivity[name] for name in names.split()]
    ) as recording:
        torch.ones(2).npu().sin().cpu()
    assert ("npujax::execute" in {event.key for event in recording.key_averages()}) == (names != "CPU")


def test_an_unknown_activity_warns():
    with pytest.warns(UserWarning, match="Only CPU and NPU"):
        profiler.profile(activities=["XPU"])


def test_a_child_thread_is_traced_while_it_asks_to_be(tmp_path):
    def work(x):
        profiler.profile.enable_profiler_in_child_thread(record_shapes=True)
        x = x.cos()
        profiler.profile.disable_profiler_in_child_thread()
        return x.tan()

    with profiler.profile() as recording, ThreadPoolExecutor(1) as thread:
        y = thread.submit(work, torch.ones(2, 3).npu().sin()).result().tanh()
    torch.testing.assert_close(y.cpu(), torch.ones(2, 3).sin().cos().tan().tanh())
    counts = {event.key: event.count for event in recording.key_averages()}
    assert counts["aten::cos"] == counts["aten::sin"] and "aten::tan" not in counts
    recording.export_chrome_trace(str(trace := tmp_path / "trace.json"))
    events = {event["name"]: event for event in json.loads(trace.read_text())["traceEvents"]}
    sin, cos, tanh = (events[f"aten::{name}"] for name in ("sin", "cos", "tanh"))
    assert sin["ts"] < cos["ts"] < tanh["ts"] and sin["tid"] == tanh["tid"] != cos["tid"]
    assert cos["args"]["Input Dims"][0] == [2, 3]


def test_a_child_thread_out_of_step_warns():
    with pytest.warns(UserWarning, match="has not called"):
        profiler.profile.disable_profiler_in_child_thread()
    with ThreadPoolExecutor(1) as thread:
        with pytest.warns(UserWarning, match="not yet disabled"), profiler.profile():
            thread.submit(profiler.profile.enable_profiler_in_child_thread).result()
        thread.submit(profiler.profile.disable_profiler_in_child_thread).result()
    with profiler.profile(), pytest.warns(UserWarning, match="profiled already"):
        profiler.profile.enable_profiler_in_child_thread()
