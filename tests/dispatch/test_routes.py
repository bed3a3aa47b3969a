import warnings

import pytest
import torch

import npujax
from npujax.dispatch import catalogue, define
from npujax.lowering.registry import lowering

library = torch.library.Library("npujax_test", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CPU")
library.define("halve_(Tensor(a!) x) -> Tensor(a!)")
library.impl("halve_", lambda x: x.div_(2), "CPU")
ops = torch.ops.npujax_test


def test_fallbacks_are_counted_and_obey_the_setting():
    x = torch.ones(2, 2).npu()
    before = npujax.metrics().fallbacks
    with pytest.raises(NotImplementedError, match=r"twice\(torch.float32\[2, 2\]\).*NPUJAX_FALLBACK=error"):
        ops.twice(x)
    with npujax.configure(fallback="warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ops.twice(ops.twice(x)).is_npu
    assert len(caught) == 1
    with npujax.configure(fallback="allow"), warnings.catch_warnings(action="error"):
        ops.halve_(x[0])
    assert x.tolist() == [[0.5, 0.5], [1, 1]]
    assert npujax.metrics().fallbacks - before == {"npujax_test::twice": 2, "npujax_test::halve_": 1}


def test_an_op_has_one_route():
    torch.npu.init()
    with pytest.raises(ValueError, match="already has"):
        lowering("mm.default")(lambda a, b: a)
    with pytest.raises(ValueError, match="already has"):
        define.composite("mm")(lambda a, b: a)
    with pytest.raises(ValueError, match="lose its gradient"):
        define.host("linear.default")(lambda a, b: a)


def test_no_core_op_falls_back():
    rows = catalogue.catalogue()

    def is_core(name):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        return torch.Tag.core in getattr(getattr(torch.ops.aten, packet), overload or "default").tags

    core = [row for row in rows if row.name.startswith("aten::") and is_core(row.name)]
    assert len(core) > 150
    assert [row for row in core if row.route not in ("lowered", "decomposed")] == []
