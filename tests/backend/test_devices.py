import pytest

from processes import python, run

PROGRAM = """
    import copy, pytest, torch, npujax
    assert torch.npu.device_count() == 2
    first = torch.ones(2, device="npu")
    torch.npu.set_device(1)
    made = [torch.ones(2, device="npu"), torch.tensor([1.0, 1.0], device="npu"), first.to("npu"), first.npu()]
    made += [torch.ones(2).to("npu"), copy.deepcopy(made[0]), made[0][None].npu_format_cast(29)[0]]
    assert {x.device.index for x in made} == {1} and sum(made).tolist() == [7, 7] and first.device.index == 0
    w = first.clone().requires_grad_()
    (w.to("npu:1") * 3).sum().backward()
    assert (w.grad.device.index, w.grad.tolist()) == (0, [3, 3])
    with pytest.raises(RuntimeError, match="npu:0 and npu:1"):
        first + made[0]
    with pytest.raises(RuntimeError, match="npu:2"):
        torch.ones(1, device="npu:2")
    print([npujax.to_jax(x).device.id for x in (first + 1, made[2], made[0] * 2)])
"""


@pytest.mark.parametrize(("xla_devices", "placement"), [(1, "[0, 0, 0]"), (2, "[0, 1, 1]")])
def test_several_devices(xla_devices, placement):
    flags = f"--xla_force_host_platform_device_count={xla_devices}"
    assert run(PROGRAM, ASCEND_RT_VISIBLE_DEVICES="4,5", JAX_PLATFORMS="cpu", XLA_FLAGS=flags) == placement


def test_a_bad_device_list_is_refused():
    done = python("-c", "import torch; torch.npu.device_count()", ASCEND_RT_VISIBLE_DEVICES="a")
    assert "must list device numbers" in done.stderr
