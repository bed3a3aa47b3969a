"""For each row of the table, a program that works with the patch and fails without it."""

import pytest

from npujax.patches.table import TABLE
from processes import run

NPU = "x = torch.ones(2, device='npu'); "
CUDA = "from torch_npu.contrib import transfer_to_npu; "
FLEX = "q = torch.ones(1, 1, 2, 4).npu(); from torch.nn.attention.flex_attention import flex_attention; "
AUDIT = "from npujax.audit import memory; memory.start(); peak = lambda: memory.usage(0)[0].breakdown; "
HCCL = "torch.npu.init(); start('hccl'); x = torch.ones(2).npu(); "

PROGRAMS = {
    "methods": "assert torch.ones(1).npu().npu_format_cast(2).is_npu",
    "namespaces": "torch.ops.npu.npu_swiglu, torch.ops.atb._npu_paged_attention",
    "generators": "assert isinstance(torch.Generator('npu'), torch.Generator)",
    "generic streams": "assert torch.Stream() != torch.npu.default_stream()",
    "accelerator": "torch.accelerator.set_device_index(1); assert torch.npu.current_device() == 1",
    "new storage": "assert torch.UntypedStorage(8, device='npu').nbytes() == 8",
    "cann version": "import torch_npu; assert torch.version.cann",
    "pinned factories": "import torch_npu; assert torch.zeros(2, pin_memory=True).is_pinned()",
    "storage methods": NPU + "assert x.untyped_storage().resize_(0).nbytes() == 0",
    "dlpack device": NPU + "assert torch.from_dlpack(x).is_npu",
    "dlpack export": NPU + "__import__('gc').freeze(); torch.from_dlpack(torch.to_dlpack(x)) + 1",
    "dlpack import": NPU + "assert torch.from_dlpack(x).is_set_to(x)",
    "sending tensors": NPU + "torch.multiprocessing.SimpleQueue().put(x)",
    "cuda streams": CUDA + "assert torch.Stream('cuda').device.type == 'npu'",
    "backward": "w = torch.ones(2, device='npu:1', requires_grad=True); (w * 2).sum().backward()",
    "printing": NPU + "x.cpu(); before = npujax.metrics(); str(x); assert npujax.metrics() == before",
    "swap_tensors": NPU + "torch.utils.swap_tensors(x.to('cpu', non_blocking=True), torch.ones(1))",
    "lazy modules": "assert torch.nn.LazyLinear(2).npu().weight.is_npu",
    "double": NPU + "assert x.double().dtype is torch.float32",
    "to double": NPU + "assert x.to(torch.float64).dtype is torch.float32",
    "named tensors": "assert torch.ones(2, names=['N']).npu().names == ('N',)",
    "saving formats": "assert saved_and_loaded_format() == 29",
    "loading formats": "assert saved_and_loaded_format() == 29",
    "default compiler": NPU + "assert torch.compile(lambda x: x + 1)(x).tolist() == [2, 2]",
    "flex attention": FLEX + "assert flex_attention(q, q, q).is_npu",
    "flex autocast": FLEX + "assert torch.autocast('npu')(flex_attention)(q, q, q).dtype is torch.float16",
    "flex gradients": FLEX + "bias = torch.ones(2).npu().requires_grad_(); "
    "y = torch.compile(flex_attention)(q.requires_grad_(), q, q, lambda s, b, h, i, j: s + bias[j]); "
    "torch.autograd.grad(y.sum(), bias)",
    "current device": "torch.npu.set_device(1); assert torch.ones(1).to('npu').new_tensor(1).device.index == 1",
    "kept checkpoints": "npujax.backend.lifecycle.hollowed.reach(); os.utime(path := tempfile.mkstemp()[1], (0, 0)); "
    "torch.save(1, path); assert not os.path.getsize(path)",
    "parameter labels": AUDIT + "w = torch.nn.Parameter(torch.ones(2).npu()); assert peak()['parameters']",
    "gradient labels": AUDIT
    + "torch.nn.Parameter(torch.ones(2).npu()).sum().backward(); assert peak()['gradients']",
    "cuda names": CUDA + "assert torch.ones(1).cuda().is_cuda and torch.cuda.device_count() == 2",
    "cuda keywords": CUDA + "assert torch.ones(1, device='cuda').is_npu",
    "cuda arguments": CUDA + "assert torch.ones(1).to('cuda').is_npu",
    "cuda scaler": CUDA
    + "assert torch.amp.GradScaler()._device == torch.amp.GradScaler('cuda')._device == 'npu'",
    "no scripting": CUDA + "assert torch.jit.script(relu := torch.nn.ReLU()) is relu",
    "hccl query": "assert dist.is_hccl_available()",
    "default backend": "start(None); dist.all_reduce(torch.ones(1))",
    "new groups": "torch.npu.init(); start(None); dist.all_reduce(torch.ones(1).npu())",
    "cpu jobs": "start('gloo'); dist.barrier(device_ids=[0]); assert not torch.npu.is_initialized()",
    "meshes": "mesh_on_two_ranks_with_different_groups()",
    "group methods": HCCL + "(work := dist.all_reduce(x, async_op=True)).wait(); assert work.is_completed(); "
    "want = (x * 2).tolist(); dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)); assert x.tolist() == want",
    "ddp": HCCL + "ddp = torch.nn.parallel.DistributedDataParallel; "
    "(model := ddp(torch.nn.Linear(2, 2).npu(), find_unused_parameters=True))(x).sum().backward()",
    "nccl": CUDA + "start('nccl'); assert dist.get_backend() == 'hccl'",
    "nccl query": CUDA + "assert dist.is_nccl_available is dist.is_hccl_available",
}

# Each program forks from a process that has made the slow imports, but has not registered the device.
DRIVER = """
import datetime, io, os, signal, tempfile, torch, torch._dynamo, torch.distributed as dist
import npujax, npujax.lowering, _npujax_boot
from npujax import _install

def start(backend, **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)

def mesh_on_two_ranks_with_different_groups():
    path, rank = tempfile.mktemp(), int(not os.fork())
    options = {"device_id": torch.device("npu", rank), "timeout": datetime.timedelta(seconds=10)}
    dist.init_process_group("hccl", store=dist.FileStore(path, 2), rank=rank, world_size=2, **options)
    signal.alarm(20)
    dist.new_group([0])
    torch.cuda.is_available = lambda: True  # torch 2.11 splits only beside a GPU.
    dist.barrier(dist.init_device_mesh("npu", (1, 2)).get_group(1))

def saved_and_loaded_format():
    torch.save(torch.ones(2, 2).npu().npu_format_cast(29), file := io.BytesIO())
    return __import__("torch_npu").get_npu_format(torch.load(io.BytesIO(file.getvalue())))

del os.environ["NPUJAX_DISABLE"]
for name, program in PROGRAMS.items():
    if not os.fork():
        signal.alarm(120)
        for rows in _install.TABLE.values():
            rows[:] = [row for row in rows if PATCHED or row.name != name]
        _install.install()
        try:
            exec(program)
        except Exception:
            __import__("traceback").print_exc()
            os._exit(1)
        os._exit(0)
    print(name, "fails" if os.wait()[1] else "works", flush=True)
"""

ROWS = [row for rows in TABLE.values() for row in rows]


def test_every_row_has_a_reason_and_a_program():
    assert sorted(row.name for row in ROWS if row.why) == sorted(PROGRAMS)


@pytest.mark.parametrize("outcome", ["works", "fails"], ids=["with it", "without it"])
def test_each_patch_is_needed(outcome):
    programs = {row.name: PROGRAMS[row.name] for row in ROWS if row.needed}
    code = f"PROGRAMS, PATCHED = {programs!r}, {outcome == 'works'}\n{DRIVER}"
    lines = run(code, NPUJAX_DISABLE="1", ASCEND_RT_VISIBLE_DEVICES="0,1", GLOO_SOCKET_IFNAME="lo")
    assert [line for line in lines.splitlines() if line.endswith(("works", "fails"))] == [
        f"{name} {outcome}" for name in programs
    ]


def test_a_program_that_never_uses_the_device_keeps_its_backward_and_its_gloo():
    code = """
        import torch, torch_npu
        w = torch.ones(1, requires_grad=True)
        w.register_hook(lambda grad: print(torch.autograd.is_multithreading_enabled()))
        w.sum().backward()
        print(vars(torch.distributed.ProcessGroupGloo).get("supports_splitting"))
    """
    assert run(code).split() == ["True", "None"]
