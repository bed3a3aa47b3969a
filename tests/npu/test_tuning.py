import pytest
import torch
import torch_npu
from torch import npu

from npujax.config.notices import warn_once
from npujax.npu import options, tuning


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr(tuning, "_device_limits", {})
    monkeypatch.setattr(tuning, "_attention", dict(tuning._attention))
    monkeypatch.setattr(options, "_tuned", {})
    yield
    torch.use_deterministic_algorithms(False)


def test_limits_read_back():
    stream, card = npu.Stream(), npu.get_device_properties()
    assert npu.get_device_limit(0)["cube_core_num"] == card.cube_core_num
    npu.set_device_limit(0, vector_num=8)
    npu.set_stream_limit(stream, cube_num=4)
    assert npu.get_stream_limit(stream) == {"cube_core_num": 4, "vector_core_num": 8}
    npu.reset_stream_limit(stream)
    assert npu.get_stream_limit(stream) == npu.get_device_limit(0)
    with pytest.raises(RuntimeError, match="one call"):
        npu.set_device_limit(0, 2)


def test_switches_read_back(tmp_path):
    npu.set_aoe(str(tmp_path / "aoe"))
    npu.enable_flash_sdp(False)
    assert (tmp_path / "aoe").is_dir() and torch_npu._C._npu_getOption("autotune") == b"enable"
    assert not npu.flash_sdp_enabled() and npu.math_sdp_enabled()


def test_tuning_changes_no_value():
    stream, scope, x = npu.Stream(), torch_npu.npu.npugraph_ex.scope, torch.ones(2).npu()
    for each in (stream, npu.SyncLaunchStream()):
        each.set_data_preprocess_stream(True)
    npu.set_op_timeout_ms(100)
    npu._subscribe_report(stream)
    npu.super_kernel_scope_begin("block")
    with scope.limit_core_num(4, 8, stream), scope.deterministic(1):
        x = x + 1
    npu.super_kernel_scope_end("block")
    npu.NPUGraph().super_kernel_optimize({"split_mode": 1}, {"debug_extend": ""})
    for release in (npu.empty_virt_addr_cache, npu.ipc_collect):
        release()
    assert npu.make_graphed_callables(torch.neg, (x,))(x).tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: npu.set_device_limit("npu:0"), TypeError),
        (lambda: npu.set_device_limit(0, -2), ValueError),
        (lambda: npu.set_stream_limit(None), TypeError),
        (lambda: npu.set_op_timeout_ms(1.5), TypeError),
        (lambda: npu._unsubscribe_report(0), TypeError),
        (lambda: npu.super_kernel_scope_begin(" "), RuntimeError),
        (lambda: npu.NPUGraph().super_kernel_optimize({"split_mode": "1"}), RuntimeError),
        (lambda: npu.NPUGraph().super_kernel_optimize(None, {"split_mode": 1}), RuntimeError),
        (lambda: npu.set_deterministic_level(4), RuntimeError),
        (lambda: npu.make_graphed_callables(torch.neg, (1,)), TypeError),
        (lambda: torch_npu.distributed.reinit_process_group(), ValueError),
    ],
)
def test_bad_arguments_raise(call, error):
    with pytest.raises(error):
        call()
    assert not tuning._device_limits


def test_a_level_sets_torchs_switch():
    with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
        npu.set_deterministic_level(2)
    assert torch.are_deterministic_algorithms_enabled() and npu._get_deterministic_level() == 2


def test_a_stretch_is_deterministic_in_both_directions():
    seen, x = [], torch.ones(2, device="npu", requires_grad=True)

    def note(*_):
        seen.append(torch.are_deterministic_algorithms_enabled())

    inside = npu.enable_deterministic_with_backward(x) * 2
    note(inside.register_hook(note))
    after = npu.disable_deterministic_with_backward(inside)
    note()
    after.sum().backward()
    note()
    assert seen == [True, False, True, False] and x.grad.tolist() == [2, 2]


def test_aclnn_shares_the_switch_of_conv():
    with npu.aclnn.flags(allow_hf32=False):
        assert not npu.conv.allow_hf32
    assert npu.aclnn.allow_hf32
    npu.aclnn.allow_hf32 = False
    assert not npu.conv.allow_hf32
    with pytest.warns(UserWarning, match="no version"):
        assert npu.aclnn.version() is None


def test_there_is_no_blas_handle():
    with pytest.warns(UserWarning, match="no BLAS"):
        assert npu.current_blas_handle() is None


def test_a_fusion_pattern_is_not_applied():
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="does not apply fusion patterns"):
        npu.npugraph_ex.register_replacement(torch.neg, torch.abs, [])
    with pytest.raises(TypeError, match="must be functions"):
        npu.npugraph_ex.register_replacement(torch.neg, None, [])
