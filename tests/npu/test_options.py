"""Options and versions. What is expected comes from npu_config.py, EnvVariables.cpp and GetCANNInfo.cpp."""

import pytest
import torch
import torch_npu
from torch_npu.npu.utils import _is_gte_cann_version
from torch_npu.utils import get_cann_version

from npujax.config import settings
from npujax.npu import options

pytestmark = pytest.mark.filterwarnings("error")
read = torch_npu._C._npu_getOption


@pytest.fixture(autouse=True)
def no_tuning(monkeypatch):
    monkeypatch.setattr(options, "_tuned", {})


@pytest.mark.parametrize(
    ("option", "error", "message"),
    [
        ({"ALLOW_CONV_TF32": "disable"}, RuntimeError, "no npu option 'ALLOW_CONV_TF32'.*ALLOW_CONV_HF32"),
        ({"jitcompile": "enable"}, RuntimeError, "no npu option"),
        ([("jitCompile", "enable")], TypeError, "takes a dict"),
        ({1: "enable"}, TypeError, "keys are strings"),
        ({"ACL_OP_SELECT_IMPL_MODE": "fast"}, ValueError, "high_performance"),
        ({"ACL_OP_COMPILER_CACHE_MODE": True}, ValueError, "force"),
        ({"ACL_OP_DEBUG_LEVEL": 5}, ValueError, "but got '5'"),
        *(({"ACL_AICORE_NUM": n}, ValueError, "ACL_AICORE_NUM") for n in (0, 33, 1.0, "all")),
    ],
)
def test_a_bad_option_raises(option, error, message):
    with pytest.raises(error, match=message):
        torch.npu.set_option(option)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ACL_AICORE_NUM", 32),
        ("ACL_AICORE_NUM", "08"),
        ("ACL_OP_DEBUG_LEVEL", 0),
        ("ACL_OP_COMPILER_CACHE_MODE", "force"),
        ("ACL_OP_COMPILER_CACHE_DIR", "cache"),
        ("NPU_FUZZY_COMPILE_BLACKLIST", "Conv2D,Add"),
    ],
)
def test_a_tuning_option_is_only_stored(name, value):
    before = settings.current()
    assert read(name) == b""
    torch.npu.set_option({name: value})
    assert read(name) == str(value).encode() and settings.current() is before


@pytest.mark.parametrize("name", ["ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE"])
def test_a_deprecated_option_warns(name):
    with pytest.warns(UserWarning, match=name):
        torch.npu.set_option({name: "high_precision"})
    assert read(name) == b"high_precision"


@pytest.mark.parametrize(
    "name", ["ALLOW_CONV_HF32", "ALLOW_INTERNAL_FORMAT", "MM_BMM_ND_ENABLE", "jitCompile"]
)
def test_only_disable_turns_these_switches_off(name):
    for value, state in [("disable", b"disable"), (False, b"enable")]:
        torch.npu.set_option({name: value})
        assert read(name) == state


def test_only_enable_turns_matmul_hf32_on():
    for value, state in [("enable", True), (True, False)]:
        torch.npu.set_option({"ALLOW_MATMUL_HF32": value})
        assert torch.npu.matmul.allow_hf32 is state


def test_cube_math_type_is_an_option_too():
    for text, state in [("2", torch.npu.CubeMathType.USE_FP16), ("0", 0), ("", None)]:
        torch.npu.set_option({"CUBE_MATH_TYPE": text})
        assert torch.npu.matmul.cube_math_type == state and read("CUBE_MATH_TYPE") == text.encode()


def test_an_unknown_attribute_is_not_stored():
    before = settings.current()
    torch.npu.conv.allow_tf32 = torch.npu.matmul.allow_tf32 = torch.npu.config.allow_hf32 = True
    assert torch.npu.conv.allow_tf32 is None and torch.npu.matmul.allow_tf32 is None
    assert not hasattr(torch.npu.config, "allow_hf32") and settings.current() is before


def test_only_the_packages_of_cann_have_a_version():
    assert {get_cann_version(), *map(get_cann_version, ["OPP_KERNEL", "ops_nn", "test-ops"])} == {"9.1.0"}
    assert set(map(get_cann_version, ["nonsense", "cann", "", "DRIVER"])) == {""}
    assert not _is_gte_cann_version("8.5.0", "nonsense")
    with pytest.raises(RuntimeError, match="name of a package"):
        get_cann_version(None)


@pytest.mark.parametrize("version", ["8.1.RC1", "8.5.0", "9.1.0", "9.1.0.beta1", "9.1.0-rc.2", "9.2.RC1"])
def test_versions_that_are_met(version):
    assert _is_gte_cann_version(version) is True


@pytest.mark.parametrize("version", ["9.1.1", "9.2.0-alpha", "10.0.0", "9.0", "9", "latest", ""])
def test_versions_that_are_not_met(version):
    assert _is_gte_cann_version(version) is False


@pytest.mark.parametrize("arguments", [("8.0.RC3",), ("7.0.0",), ("8.1.0",), ("25.0.0", "DRIVER")])
def test_versions_that_cannot_be_compared(arguments):
    with pytest.raises(RuntimeError, match="can be compared"):
        _is_gte_cann_version(*arguments)
