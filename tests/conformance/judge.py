"""Judging one OpInfo entry: forward in each dtype, with its variants, then gradients and error inputs."""

import random
import re
import tomllib
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import npujax
from against_cpu import assert_close, gradients, to_cpu
from conformance.gauge import CANONICAL, UNSPECIFIED

DTYPES = ("float32", "int64", "bool", "float16", "bfloat16")
CHECKS = (*DTYPES, "grad", "errors")
VARIANT_SAMPLES = 2
"""How many samples also run non-contiguous, with `out=` and in place."""
RUNS_PER_PROGRAM = 48
"""Calls recorded before a read share one compile, whose time grows faster than their number."""

OPS = {op.full_name: op for op in op_db}
KNOWN = {
    (name, check): entry["fails_with"]
    for path in Path(__file__).with_name("known").glob("*.toml")
    for name, entry in tomllib.loads(path.read_text()).items()
    if torch.__version__ >= entry.get("since", "2")
    for checks in entry.keys() - {"fails_with", "since"}
    for check in checks.split()
}
"""The strict expected failures, each with a pattern for the start of its `Type: message`."""


class NothingCompared(Exception):
    """The check has no call that reaches the device and that the CPU gives a reference for."""


def is_known(name, check, error):
    return (name, check) in KNOWN and bool(re.match(KNOWN[name, check], f"{type(error).__name__}: {error}"))


def names_cpu(x):
    return isinstance(x, str | torch.device) and str(x) == "cpu"


def copied(tree, device):
    """Fresh copies that keep their strides, offsets and aliasing."""
    storages = {}

    def move(x):
        if names_cpu(x):
            return device
        if not isinstance(x, torch.Tensor) or x.is_meta:
            return x
        if x.layout is not torch.strided:
            return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
        key = (x.untyped_storage()._cdata, x.dtype)
        if key not in storages:
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            fills = x.is_contiguous() and x.numel() == whole.numel()
            storages[key] = (whole.view(x.shape) if fills else whole).to(device, copy=True)
        view = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return (view.conj() if x.is_conj() else view).detach().requires_grad_(x.requires_grad)

    return tree_map(move, tree, is_leaf=lambda x: isinstance(x, torch.Size))


def arguments(op, sample, device):
    args, kwargs = copied(((sample.input, *sample.args), sample.kwargs), device)
    if op.name == "tensor_split":  # torch wants these indices on the CPU.
        args = (args[0], *sample.args)
    if op.is_factory_function:
        kwargs["device"] = device
    return args, kwargs


def forward(op, sample, device):
    args, kwargs = arguments(op, sample, device)
    return op(*args, **kwargs)


def noncontiguous(op, sample, device):
    return forward(op, sample.noncontiguous(), device)


def with_out(op, sample, device):
    args, kwargs = arguments(op, sample, device)
    out = tree_map(lambda t: torch.empty(0, dtype=t.dtype, device=device), forward(op, sample, "cpu"))
    op(*args, **kwargs, out=out)
    return out


def in_place(op, sample, device):
    args, kwargs = arguments(op, sample, device)
    op.inplace_variant(*args, **kwargs)
    return args[0]


def backward(op, sample, device):
    args, kwargs = arguments(op, sample, device)
    return gradients(sample.output_process_fn_grad(op(*args, **kwargs)), (args, kwargs))


def widened(sample):
    def widen(x):
        half = getattr(x, "dtype", x) in (torch.float16, torch.bfloat16)
        return x if not half else x.float() if isinstance(x, torch.Tensor) else torch.float32

    return sample.transform(widen)


def is_random(op, sample):
    attends = op.name == "nn.functional.multi_head_attention_forward"
    return op.name in UNSPECIFIED or bool(sample.args[9] if attends else sample.kwargs.get("dropout_p"))


def compare(op, way, sample, actual, expected):
    def canonical(results):
        results = to_cpu(results)
        if is_random(op, sample):
            return tree_map_only(torch.Tensor, lambda t: (tuple(t.shape), t.dtype), results)
        return (
            CANONICAL[op.name](results, sample) if op.name in CANONICAL and way is not backward else results
        )

    try:
        assert_close(canonical(actual), canonical(expected))
    except AssertionError:
        if not any(
            getattr(t, "dtype", None) in (torch.float16, torch.bfloat16) for t in tree_leaves(sample.input)
        ):
            raise
        # Some CPU kernels round to half on the way. The same op in fp32, rounded once, is the better reference.
        precise = tree_map(lambda p, e: p.to(e.dtype), way(op, widened(sample), "cpu"), expected)
        assert_close(canonical(actual), canonical(precise))


def shuffled(items):
    items = list(items)
    random.Random(0).shuffle(items)
    return items


def applies(op, check):
    if check == "errors":
        return op.error_inputs_func is not None
    if check == "grad":
        return torch.float32 in op.supported_backward_dtypes("cpu")
    return getattr(torch, check) in op.supported_dtypes("cpu")


def reaches_device(op, sample):
    """A call with no tensor and no device, such as `torch.pow(2, 3)`, would compare the CPU with itself."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return op.is_factory_function or any(names_cpu(x) or getattr(x, "is_cpu", False) for x in leaves)


def has_values(results):
    return any(x.numel() if isinstance(x, torch.Tensor) else x is not None for x in tree_leaves(results))


def references(op, check, limit):
    """The calls to compare, with the CPU's results. It goes on past `limit` while all results are empty."""
    dtype = torch.float32 if check == "grad" else getattr(torch, check)
    runs, found_values = [], False
    for number, sample in enumerate(shuffled(op.sample_inputs("cpu", dtype, requires_grad=check == "grad"))):
        if found_values and limit is not None and number >= limit:
            break
        ways = [backward if check == "grad" else forward]
        if check != "grad" and number < VARIANT_SAMPLES:
            ways += [noncontiguous, *[with_out] * op.supports_out, *[in_place] * bool(op.inplace_variant)]
        for way in ways if reaches_device(op, sample) else ():
            try:
                expected = way(op, sample, "cpu")
            except Exception:
                continue  # The CPU gives no reference for this call.
            runs.append((way, sample, expected))
            found_values |= has_values(expected)
    return runs if found_values else []


def check_samples(op, check, limit):
    if not (runs := references(op, check, limit)):
        raise NothingCompared(f"{op.full_name} {check}")

    def explained(step, way, sample, *rest):
        try:
            return step(*rest)
        except Exception as error:
            error.add_note(f"[{way.__name__}] {sample.summary()}")
            raise

    for start in range(0, len(runs), RUNS_PER_PROGRAM):
        batch = runs[start : start + RUNS_PER_PROGRAM]
        results = [explained(way, way, sample, op, sample, "npu") for way, sample, _ in batch]
        for (way, sample, expected), actual in zip(batch, results):
            explained(compare, way, sample, op, way, sample, actual, expected)


def error_of(op, sample, device):
    try:
        to_cpu(forward(op, sample, device))
        torch.npu.synchronize()
    except Exception as error:
        return error
    return None


def rejected_inputs(op):
    """The error inputs that reach the device, and that the CPU does reject."""
    return [
        case
        for case in op.error_inputs("cpu")
        if reaches_device(op, case.sample_input)
        and isinstance(error_of(op, case.sample_input, "cpu"), case.error_type)
    ]


def check_errors(op):
    if not (cases := rejected_inputs(op)):
        raise NothingCompared(f"{op.full_name} errors")
    wrong = [
        f"expected {case.error_type}, got {actual!r:.130} for {case.sample_input.summary():.200}"
        for case in cases
        if not isinstance(actual := error_of(op, case.sample_input, "npu"), case.error_type)
    ]
    assert not wrong, f"{len(wrong)} of {len(cases)}: " + "\n".join(wrong[:3])


def run_check(name, check, limit=None):
    """Returns only if something was compared, and all of it matched."""
    op = OPS[name]
    if not applies(op, check):
        raise NothingCompared(f"{name} {check}")
    with npujax.configure(chip="ideal", fallback="allow"), warnings.catch_warnings(action="ignore"):
        if check == "errors":
            check_errors(op)
        else:
            check_samples(op, check, limit)
