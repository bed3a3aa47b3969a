"""One sample of each OpInfo op, forward and backward, for `test_other_platforms.py`."""

import contextlib

import pytest

from conformance.judge import KNOWN, OPS, NothingCompared, applies, run_check

FIRST = {
    name: next((check for check in ("float32", "int64") if applies(op, check)), "grad")
    for name, op in OPS.items()
}


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    for check in {FIRST[name], "grad"} - {check for known, check in KNOWN if known == name}:
        with contextlib.suppress(NothingCompared):
            run_check(name, check, limit=1)
