import json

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
