"""Each of these crashed or broke the process before its patch, so each runs in a process of its own."""

import pytest

from processes import run

CRASHES = {
    "storage from a size": "assert torch.UntypedStorage(8, device='npu').fill_(3).tolist() == [3] * 8",
    "storage clone": "assert x.untyped_storage().clone().tolist() == x.cpu().untyped_storage().tolist()",
    "storage new": "assert x.untyped_storage().new().device.type == 'npu'",
    "storage move": "assert torch.UntypedStorage([1, 2]).npu().cpu().tolist() == [1, 2]",
    "storage byteswap": "s = torch.UntypedStorage([1, 2]).npu(); s.byteswap(torch.int16); assert s[0] == 2",
    "deepcopy": "assert copy.deepcopy(x).tolist() == [1, 2]",
    "load": "f = io.BytesIO(); torch.save(x, f); f.seek(0); assert torch.load(f).tolist() == [1, 2]",
    "conjugate": "z = (x * 1j).conj(); assert z.cpu().tolist() == [-1j, -2j] and z.imag.tolist() == [-1, -2]",
    "Ctrl-C in the guard": "with suppress(KeyboardInterrupt): fail(*map(call, [interrupt_main, w.t]))",
    "another signal in the guard": "signal.signal(signal.SIGTERM, fail)\n"
    "with suppress(KeyError): fail(*map(call, [partial(interrupt_main, signal.SIGTERM), w.t]))",
    "use after a fork": "x.tolist(); assert 'forked subprocess' in in_a_child(lambda: x + 1)",
    "DataLoader workers": "assert sum(map(x.add, DataLoader([1, 2], None, num_workers=1)))[0] == 5",
    "tensor hook": "y = w * 2; y.register_hook(fail); expect_failure(y)",
    "post-accumulate hook": "w.register_post_accumulate_grad_hook(fail); expect_failure(w * 2)",
    "node hook": "y = w * 2; y.grad_fn.register_prehook(fail); expect_failure(y)",
    "saved-tensor hook": "with saved_tensors_hooks(lambda t: t, fail): expect_failure(w * w)",
}

PRELUDE = """
import copy, io, os, signal, sys, traceback, torch
torch.ops.npu.npu_swiglu  # Loads JAX and the kernels, but does not start the device.
from _thread import interrupt_main
from contextlib import suppress
from functools import partial
from operator import call
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.data import DataLoader

signal.signal(signal.SIGINT, signal.default_int_handler)

def in_a_child(fn):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            fn()
        except RuntimeError as error:
            os.write(writer, str(error).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    return os.read(reader, 999).decode()

def fail(*args):
    raise KeyError("mine")

def expect_failure(y):
    try:
        y.sum().backward()
    except KeyError as error:
        assert error.args == ("mine",)
    else:
        raise AssertionError("the exception was lost")

# Each case forks before JAX starts its threads, which spares it the imports.
for name, case in CASES.items():
    if not os.fork():
        try:
            x = torch.tensor([1.0, 2.0]).npu()
            w = x.clone().requires_grad_()
            exec(case)
            assert torch.autograd.grad((x.requires_grad_() * 3).sum(), x)[0].tolist() == [3, 3]
        except BaseException:
            print(name, "raised", repr(traceback.format_exc()), flush=True)
        os._exit(0)
    print(name, "exited with", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_crashes_are_closed():
    assert run(f"CASES = {CRASHES!r}\n{PRELUDE}").splitlines() == [
        f"{name} exited with 0" for name in CRASHES
    ]


def test_registering_after_a_backward():
    code = """
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import torch_npu
        w = torch.ones(2, device="npu", requires_grad=True)
        (w * 2).sum().backward()
        print(w.grad.tolist())
    """
    assert run(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == "[2.0, 2.0]"


@pytest.mark.parametrize("workers", [0, 1])
def test_cpu_programs_behave_as_before_and_never_load_jax(workers):
    code = f"""
        import copy, sys, torch
        from torch.utils.data import DataLoader
        torch.manual_seed(0)
        model = copy.deepcopy(torch.nn.Linear(2, 1)).double()
        optimizer = torch.optim.Adam(model.parameters())
        for batch in DataLoader(torch.ones(4, 2).double(), 2, pin_memory=True, num_workers={workers}):
            with torch.random.fork_rng():
                model(batch.to("cpu", non_blocking=True)).sum().backward()
            optimizer.step()
        print(batch.dtype, batch.is_pinned(), "jax" in sys.modules)
    """
    assert run(code) == "torch.float64 True False"
