"""A seeded slice of the OpInfo sweep. `make conformance` runs all of it."""

import itertools
import random
import warnings

import pytest

from conformance.judge import CHECKS, KNOWN, OPS, applies, is_known, rejected_inputs, run_check

SIZE = 250
PAIRS = [(name, check) for name in sorted(OPS) for check in CHECKS if applies(OPS[name], check)]


def is_comparable(pair):
    """Jiterator ops need CUDA, and `broadcast_shapes` takes no tensor. Any other empty check fails its test."""
    name, check = pair
    if name.startswith("jiterator") or name == "broadcast_shapes":
        return False
    with warnings.catch_warnings(action="ignore"):
        return check != "errors" or bool(rejected_inputs(OPS[name]))


SLICE = sorted(itertools.islice(filter(is_comparable, random.Random(0).sample(PAIRS, SIZE + 50)), SIZE))
assert len(SLICE) == SIZE


@pytest.mark.parametrize(("name", "check"), SLICE)
def test_op(name, check):
    if (name, check) in KNOWN:
        with pytest.raises((AssertionError, NotImplementedError)) as caught:
            run_check(name, check)
        assert is_known(name, check, caught.value), caught.value
    else:
        run_check(name, check, limit=3)
