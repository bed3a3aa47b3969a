import importlib
import inspect
from unittest import mock

import pytest
import torch
import torch_npu
from torch_npu._paths import PATHS

import npujax
from npujax.npu import refusals
from npujax.npu.extras import absent
from processes import run


def test_each_path_has_its_names():
    for path, sources in PATHS.items():
        module = importlib.import_module(f"torch_npu.{path}")
        names = {name.partition("=")[0] for some in sources.values() for name in some.split()}
        assert names <= set(dir(module))
        assert all(getattr(module, name) is not None for name in names)


def test_each_way_of_importing_gives_the_same_object():
    code = """
        import importlib.util, sys, torch
        from torch_npu.npu.amp.autocast_mode import autocast
        from torch_npu.npu.mstx import mstx
        from torch_npu.npu import npu_config
        from torch_npu.profiler import *
        import torch_npu.utils.collect_env as report, torch_npu
        assert autocast is torch.npu.amp.autocast and mstx is torch.npu.mstx
        assert npu_config.set_option is torch.npu.set_option and profile is torch_npu.profiler.profiler.profile
        assert importlib.util.find_spec("torch_npu.optim.npu_fused_sgd") and report is torch_npu.utils.collect_env
        assert not {"jax", "npujax.npu.optim", "npujax.npu.extras.collect_env"} & set(sys.modules)
    """
    run(code)


def test_unknown_names_and_patches_behave_as_in_any_module():
    with pytest.raises(ImportError):
        from torch_npu.utils import nothing  # noqa: F401
    with mock.patch("torch_npu.profiler.schedule") as patched:
        assert torch_npu.profiler.schedule is patched
    assert torch_npu.profiler.schedule is torch_npu.profiler.scheduler.Schedule


def test_what_needs_a_card_says_why():
    holders = (refusals, absent)
    refused = [x for holder in holders for _, x in inspect.getmembers(holder) if hasattr(x, "refusal")]
    assert torch.npu.NPUPluggableAllocator in refused and absent.NpuExtension in refused
    for x in refused:
        with pytest.raises(NotImplementedError, match=f"{x.__name__} is not modelled by npujax: .{{20}}"):
            x()
    assert next(iter(inspect.signature(torch.npu.NPUPluggableAllocator).parameters)) == "path_to_so_file"


def test_contrib_has_some_layers_and_refuses_the_rest():
    from torch_npu.contrib import DropoutWithByteMask, NpuDropPath
    from torch_npu.contrib.function import roll
    from torch_npu.contrib.module.focus import Focus

    x = torch.ones(64, 2).npu()
    for layer in (DropoutWithByteMask(0.5), NpuDropPath(0.5)):
        assert set(layer(x).flatten().tolist()) == {0, 2}
    NpuDropPath.enable_droppath_ensemble(layer)
    assert layer.eval()(x) is x
    for unbuilt in (roll, Focus):
        with pytest.raises(NotImplementedError, match="has not been built"):
            unbuilt(x)


def test_a_quantised_convolution():
    layer = torch_npu.contrib.module.QuantConv2d(2, 3, 2, torch.float16, padding=1, bias=False).npu()
    x, weight = (torch.randint(-3, 3, shape, dtype=torch.int8) for shape in ((1, 2, 3, 3), (3, 2, 2, 2)))
    layer.weight.data, layer.scale.data = weight.npu(), torch.full((3,), 0.5).npu()
    expected = torch.nn.functional.conv2d(x.float(), weight.float(), padding=1) / 2
    with npujax.configure(chip="ideal"):
        assert torch.equal(layer(x.npu()).cpu(), expected.half())
