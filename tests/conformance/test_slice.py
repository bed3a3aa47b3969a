"""A seeded slice of the OpInfo sweep. `make conformance` runs all of it."""

import random

import pytest

from conformance.judge import CHECKS, KNOWN, OPS, applies, run_check

PAIRS = [(name, check) for name in sorted(OPS) for check in CHECKS if applies(OPS[name], check)]


@pytest.mark.parametrize(("name", "check"), sorted(random.Random(0).sample(PAIRS, 250)))
def test_op(name, check):
    if (name, check) in KNOWN:
        with pytest.raises(Exception):  # noqa: B017  (a strict expected failure, of whichever kind)
            run_check(name, check)
    else:
        run_check(name, check, limit=3)
