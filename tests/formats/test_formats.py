import copy
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_npu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch_npu import Format, get_npu_format

import npujax
from against_cpu import assert_close
from processes import run

VECTORS = json.loads(Path(__file__).with_name("format_vectors.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*(allow_internal_format|FRACTAL_NZ)")


def packed(format_, *shape, dtype=torch.float16):
    return torch.rand(shape).to(dtype).npu().npu_format_cast(format_)


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: f"{case['format']}-{case['logical_shape']}")
def test_storage_matches_the_reference_vectors(case):
    x = torch.randint(1, 127, case["logical_shape"]).to(getattr(torch, case["dtype"]))
    cast = x.npu().npu_format_cast(case["format_id"])
    stored = npujax.physical(cast)
    assert str(get_npu_format(cast)) == case["format"] and list(stored.shape) == case["storage_shape"]
    assert np.count_nonzero(stored) == x.numel() and torch_npu.get_storage_size(cast) == stored.size
    for logical, physical in case["samples"]:
        assert stored[tuple(physical)] == x[tuple(logical)].item()


RANKS = {3: (1, 5), 4: (1, 5), 29: (2, 4), 27: (5, 5), 32: (5, 5), 33: (5, 5), 51: (2, 3)}


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_round_trips(data):
    format_ = data.draw(st.sampled_from(sorted(RANKS)))
    sizes = st.sampled_from([1, 2, 3, 16, 17, 0])
    shape = data.draw(st.lists(sizes, min_size=RANKS[format_][0], max_size=RANKS[format_][1]))
    dtype = data.draw(st.sampled_from([torch.int8, torch.float16, torch.int64]))
    x = (torch.arange(math.prod(shape)) % 101).reshape(shape).to(dtype)
    cast = x.npu().npu_format_cast(format_)
    torch.npu.synchronize()
    assert_close([cast, cast.npu_format_cast(Format.ND)], [x, x], exact=True)


def final_layout(fn, *args):
    text = str(npujax.explain(fn, *args))
    return text[text.index("StableHLO") :]


def test_packing_is_pad_reshape_transpose_and_pairs_cancel():
    x = torch.rand(2, 3, 4, 5).npu()
    text = str(npujax.explain(lambda x: x.npu_format_cast(3), x))
    assert all(f"= {name}(" in text for name in ("pack", "pad", "reshape", "transpose"))
    assert "transpose" not in final_layout(lambda x: x.npu_format_cast(3).npu_format_cast(0) + 1, x)


def test_pointwise_ops_run_packed_and_padding_stays_out(mode):
    torch.npu.config.allow_internal_format = True
    x = packed(Format.NC1HWC0, 2, 3, 4, 5, dtype=torch.float32).add_(1)
    assert "transpose" not in final_layout(lambda x: (x / x).exp() + 1, x)
    y = (x / x).exp()
    assert np.count_nonzero(npujax.physical(y)) == y.numel()
    assert_close(y.sum(), torch.tensor(120 * math.e))
    integers = torch.full((3, 5), 2).npu().npu_format_cast(Format.FRACTAL_NZ)
    assert (integers // integers).sum().item() == 15


def test_casts():
    x = torch.rand(2, 3, 4, 5).npu().requires_grad_()
    assert x.npu_format_cast(Format.NHWC) is x and get_npu_format(x) is Format.NHWC
    cast = torch_npu.npu_format_cast(x, 3)
    assert (
        get_npu_format(cast[0]) is Format.NC1HWC0 and get_npu_format(cast.npu_format_cast(2)) is Format.NCHW
    )
    assert torch.autograd.grad((cast * 2).sum(), x)[0].unique().tolist() == [2]
    view, values = x.detach()[1], x.cpu()
    assert torch_npu.npu_format_cast_(x, 4) is x and get_npu_format(view) is Format.FRACTAL_Z
    assert_close(view, values[1], exact=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.npu_format_cast(99), RuntimeError, "npu_format_cast: unknown format type 99"),
        (lambda x: x.npu_format_cast(Format.HWCN), RuntimeError, "unknown format type 16"),
        (lambda x: x.npu_format_cast("NZ"), TypeError, "got 'NZ'"),
        (lambda x: x.npu_format_cast(29), RuntimeError, "unsupported cast from NC1HWC0 to FRACTAL_NZ"),
        (lambda x: x.npu_format_cast_(29), RuntimeError, "unsupported cast"),
        (lambda x: x.float().npu_format_cast(32), RuntimeError, "cannot convert"),
        (lambda x: x.cpu().npu_format_cast(3), RuntimeError, "expected an npu tensor"),
        (lambda x: get_npu_format(x.cpu()), RuntimeError, "expected an npu tensor"),
        (lambda x: torch_npu.empty_with_format([2], acl_format=1), RuntimeError, "cannot convert"),
    ],
)
def test_bad_casts(call, error, message):
    x = packed(3, 2, 3, 4, 5)
    with pytest.raises(error, match=message):
        call(x)
    assert get_npu_format(x) == 3


@pytest.mark.parametrize(
    ("shape", "asked", "given"),
    [
        *(((), 3, "ND"), ((1,), 51, "ND"), ((5,), 29, "ND"), ((2, 2), 0, "ND"), ((2,) * 4, 2, "NCHW")),
        *(((2,) * 5, 2, "ND"), ((2,) * 4, 30, "NCHW"), ((2,) * 5, 30, "NCDHW"), ((2, 2), 29, "FRACTAL_NZ")),
    ],
)
def test_allocation(shape, asked, given):
    assert get_npu_format(torch_npu.empty_with_format(shape, acl_format=asked)).name == given
    assert get_npu_format(torch.empty(shape, device="npu")).name == {4: "NCHW", 5: "NCDHW"}.get(
        len(shape), "ND"
    )


@pytest.mark.parametrize(
    ("call", "with_flag", "without"),
    [
        (lambda: packed(3, 1, 3, 2, 2) * 2, "NC1HWC0", "NCHW"),
        (lambda: torch.tensor(2.0).npu() * packed(29, 3, 3), "FRACTAL_NZ", "ND"),
        (lambda: packed(2, 3, 3) + packed(29, 3, 3), "ND", "ND"),
        (lambda: packed(29, 3, 3).softmax(0), "FRACTAL_NZ", "ND"),
        (lambda: packed(29, 3, 3, dtype=torch.float64) * 2, "ND", "ND"),
        (lambda: functional.conv2d(packed(0, 1, 3, 4, 4), packed(0, 2, 3, 1, 1)), "NC1HWC0", "NCHW"),
        (
            lambda: functional.conv2d(packed(3, 1, 3, 4, 4).float(), packed(0, 2, 3, 1, 1).float()),
            "NCHW",
            "NCHW",
        ),
        (lambda: functional.max_pool2d(packed(3, 1, 3, 4, 4), 2), "NC1HWC0", "NCHW"),
        (lambda: packed(2, 3, 3) @ packed(29, 3, 3), "ND", "ND"),
        (lambda: packed(3, 1, 3, 2, 2).sum(0), "ND", "ND"),
        (lambda: torch.cat([packed(3, 1, 16, 2, 2)] * 2), "NC1HWC0", "NCHW"),
        (lambda: torch.cat([packed(3, 1, 3, 2, 2)] * 2), "NCHW", "NCHW"),
        (lambda: packed(29, 2, 3, 3)[1].clone(), "FRACTAL_NZ", "ND"),
        (lambda: packed(29, 3, 4).t().clone(), "ND", "ND"),
        (lambda: packed(3, 1, 16, 2, 2).clone(), "NC1HWC0", "NCHW"),
        (lambda: packed(3, 1, 3, 2, 2).clone(), "NCHW", "NCHW"),
        (lambda: torch.empty_like(packed(29, 3, 3)), "FRACTAL_NZ", "ND"),
        (lambda: packed(29, 3, 3).float(), "ND", "ND"),
        (lambda: packed(29, 3, 3).mul_(2).copy_(torch.ones(3)), "FRACTAL_NZ", "FRACTAL_NZ"),
        (lambda: packed(29, 3, 3).resize_(2, 2), "ND", "ND"),
        (lambda: torch.neg(packed(29, 3, 3), out=packed(2, 3, 3)), "FRACTAL_NZ", "ND"),
        (lambda: torch.neg(packed(2, 3, 3), out=packed(29, 3, 3)), "ND", "ND"),
    ],
)
def test_output_formats(call, with_flag, without):
    for flag, expected in ((True, with_flag), (False, without)):
        torch.npu.config.allow_internal_format = flag
        assert get_npu_format(call()).name == expected


def test_out_cannot_be_recast_while_it_is_an_input():
    out = packed(29, 3, 3)
    with pytest.raises(RuntimeError, match="also an input"):
        torch.add(packed(2, 3, 3), out, out=out)


def test_older_chips_default_to_internal_formats_and_obey_the_flag_in_casts():
    with npujax.configure(chip="Ascend910A"):
        assert get_npu_format(packed(29, 3, 3) + 1) is Format.FRACTAL_NZ
        torch.npu.config.allow_internal_format = False
        assert get_npu_format(packed(29, 3, 3)) is Format.ND
        torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable"})
        assert get_npu_format(packed(2, 3, 3) @ packed(2, 3, 3)) is Format.FRACTAL_NZ


def test_a_format_survives_copies_and_the_file_opens_in_plain_torch(tmp_path):
    x = packed(Format.FRACTAL_NZ, 3, 5).add_(1)
    torch.save({"row": x[1], "whole": torch.nn.Parameter(x)}, path := tmp_path / "x.pt")
    loaded = torch.load(path)
    for duplicate in (copy.deepcopy(x), loaded["whole"]):
        assert get_npu_format(duplicate) is Format.FRACTAL_NZ
        assert (npujax.physical(duplicate) == npujax.physical(x)).all()
    assert_close(loaded["row"], x[1], exact=True)
    code = f"import torch; print(torch.load({str(path)!r}, map_location='cpu')['whole'].tolist())"
    assert run(code, NPUJAX_DISABLE="1") == str(x.tolist())


def test_a_saved_format_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(
        torch._utils, "get_tensor_metadata", lambda t: {"npujax_format/ND/torch.int8/99/1": True}
    )
    torch.save(packed(2, 3), buffer := io.BytesIO())
    with pytest.raises(RuntimeError, match="does not fit"):
        torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("cast", [torch_npu.npu_format_cast, torch_npu.npu_format_cast_])
def test_hints_change_neither_values_nor_the_format(cast):
    x = torch.randint(0, 9, (20, 24), dtype=torch.int32)
    y = cast(x.npu(), 29, torch.int32, input_dtype=torch_npu.int4)
    assert get_npu_format(y) is Format.FRACTAL_NZ
    assert_close(y, x)
    with pytest.raises(RuntimeError, match="must stand for a dtype"):
        cast(x.npu(), 29, customize_dtype=1000)
    with npujax.configure(chip="Ascend310P3"), pytest.raises(RuntimeError, match="takes no customize_dtype"):
        cast(x.npu(), 29, customize_dtype=3)
