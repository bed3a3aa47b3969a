"""Every op of the tests' graphs lowers for CUDA and for a TPU, but for those that are known to fall back."""

import json

import torch

from npujax.lowering import registry
from processes import python

FALLING_BACK = {("aten::linalg_eig", "tpu"), ("aten::_linalg_eigvals", "tpu")}
TESTS = (
    "tests/lowering",
    "tests/formats",
    "tests/precision",
    "tests/tensor",
    "tests/slow/every_opinfo_op.py",
)


def test_every_op_lowers_for_the_accelerators(tmp_path):
    done = python("-m", "pytest", "-q", "-n", "2", "-p", "other_platforms", f"--lowered={tmp_path}", *TESTS)
    assert done.returncode == 0, done.stdout
    outcomes = [row for path in tmp_path.glob("*.json") for row in json.loads(path.read_text())]
    torch.npu.init()
    unseen = registry.LOWERINGS.keys() - {name for name, _, _ in outcomes}
    print(
        f"{len(outcomes) // 2} ops were lowered. No graph had these of {len(registry.LOWERINGS)}: {sorted(unseen)}"
    )
    assert outcomes and {(name, platform) for name, platform, refusal in outcomes if refusal} == FALLING_BACK
