"""Writing a random program. Each line is tried on the CPU as it is written, so the next can depend on its values."""

import math
import random

import numpy as np
import torch

from npujax.tensor.regions import Region

DTYPES = [
    f"torch.{name}" for name in ["uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
]
PACKABLE = (torch.float16, torch.float32, torch.int32, torch.int8)
FORMATS = {2: [2, 29], 3: [2, 29], 4: [0, 2, 3, 4, 29]}
"""By rank."""

PRELUDE = """import npujax, pytest, torch, torch_npu

def cast(x, to): return x.clone().npu_format_cast(2).npu_format_cast(to) if x.is_npu else x.clone()
def cast_(x, to): return x.npu_format_cast_(2).npu_format_cast_(to) if x.is_npu else x
def bits(x): return x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
def plain(x): return x.masked_fill(x.isnan(), torch.nan) if x.dtype is torch.bfloat16 else x
def read(x): return [step for n, step in zip(x.shape, x.stride()) if n > 1], bits(plain(x.cpu()))
"""


def is_tame(*tensors):
    """Whether arithmetic on these is exact. Bits that were another dtype's seldom are."""
    floats = [x.double() for x in tensors if x.is_floating_point()]
    return all(bool(((x == x.round()) & (x.abs() <= 100)).all()) for x in floats)


def has_fragile_nans(x):
    """XLA keeps a bfloat16 NaN a NaN, but not its bits."""
    return x.dtype is torch.bfloat16 and bool(x.isnan().any())


def addresses(x):
    every = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return every.as_strided(x.shape, x.stride(), x.storage_offset())


def overlap(a, b):
    return a.untyped_storage() is b.untyped_storage() and np.shares_memory(
        Region.of(a).bytes_in(1), Region.of(b).bytes_in(1)
    )


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.names = random.Random(seed), [], []
        self.scope = {"device": "cpu"}
        exec(PRELUDE, self.scope)

    def one(self, *choices):
        return self.random.choice(choices)

    def below(self, n):
        return self.random.randrange(max(n, 1))

    def do(self, line):
        """A line that torch refuses is left out, unless that is for overlap, which the npu has to refuse too."""
        try:
            exec(line, self.scope)
        except (RuntimeError, IndexError) as error:
            if "single memory location" in str(error):
                self.lines.append(f"with pytest.raises(RuntimeError, match='single memory location'): {line}")
            return False
        self.lines.append(line)
        return True

    def let(self, expression):
        name = f"t{len(self.lines)}"
        if self.do(f"{name} = {expression}"):
            self.names.append(name)

    def values(self, shape, dtype):
        count, step = math.prod(shape), self.random.randint(1, 12)
        return f"(torch.arange({count}) * {step} % 23 - 6).view({list(shape)}).to({dtype}).to(device)"

    def new(self, *_):
        shape = [self.one(1, 2, 2, 3, 4, 4, 6, 17) for _ in range(self.one(1, 2, 2, 3, 4))]
        if math.prod(shape) <= 600:
            self.let(self.values(shape, self.one(*DTYPES)))

    def view(self, name, x):
        dim, rank = self.below(x.ndim), self.random.randint(1, 3)
        size, room = x.shape[dim] if x.ndim else 1, x.untyped_storage().nbytes() // x.itemsize
        start, lead = self.below(size), ":, " * dim
        sizes, strides = (
            [self.random.randint(low, high) for _ in range(rank)] for low, high in ((1, 4), (0, 6))
        )
        self.let(
            name
            + self.one(
                f"[{lead}{start}:{self.random.randint(start + 1, size + 1)}:{self.one(1, 1, 2, 3)}]",
                f"[{lead}{start}:]",
                f"[{lead}{start}]",
                f".permute({self.random.sample(range(x.ndim), x.ndim)})",
                f".view({self.one(-1, (2, -1), (-1, 2), (-1, 3), (2, -1, 2))})",
                f".diagonal({self.one(-1, 0, 1)})",
                f".unfold({dim}, {self.below(size) + 1}, {self.one(1, 2, 3)})",
                f"[None].expand({[2, *x.shape]})",
                f".as_strided({sizes}, {strides}, {self.below(room // 2)})",
                f".view({self.one(*DTYPES)})",
                f".view({self.one(*DTYPES)})",
            )
        )

    def alias(self, name, x):
        blank = f"torch.empty(0, dtype={self.one(*DTYPES)}, device=device)"
        self.let(f"{blank}.set_({name}.untyped_storage())")

    def compute(self, name, x):
        dim = self.below(x.ndim)
        moves = [".clone()", ".contiguous()", f".flip({dim})", f".roll(1, {dim})", ".reshape(-1)"]
        sums = [".add(3)", ".mul(2)", ".abs()", f".to({self.one(*DTYPES[2:])})", f".amax({dim}).abs()"]
        if not has_fragile_nans(x):
            self.let(name + self.one(*moves, *sums * is_tame(x)))

    def source(self, x):
        """An operand for a write to `x`, which is a view of the same storage if one fits."""
        fitting = [
            n for n in self.names if self.scope[n].numel() >= x.numel() and self.scope[n].dtype == x.dtype
        ]
        name = self.one(*fitting)
        y = self.scope[name]
        if y.shape == x.shape and self.below(4):
            return name
        start = self.below(y.numel() - x.numel() + 1)
        part = f"{name}.reshape(-1)[{start}:{start + x.numel()}].view({list(x.shape)})"
        return self.one(part, part, self.values(x.shape, x.dtype))

    def write(self, name, x):
        source, dim = self.source(x), self.below(x.ndim)
        y = eval(source, self.scope)
        if addresses(x).unique().numel() < x.numel() or has_fragile_nans(x) or has_fragile_nans(y):
            return self.do(f"{name}.fill_({self.below(9)})")
        # torch refuses the overlap of dense tensors. With any other, the result depends on its order of work.
        if overlap(x, y) and not (x.is_contiguous() and y.is_contiguous()):
            source += ".clone()"
        index = f"torch.tensor([{self.below(x.shape[dim] if x.ndim else 1)}], device=device)"
        mask = f"{self.values(x.shape, 'torch.int32')} > 5"
        moves = [f".copy_({source})", f".copy_({source})", f".fill_({self.below(9)})", ".zero_()"]
        moves += [f".index_fill_({dim}, {index}, 5)", f".masked_fill_({mask}, 7)", f"[{index}] = 4"]
        sums = [f".add_({source})", f".sub_({source})", ".add_(1)", ".mul_(2)", ".clamp_(2, 9)"]
        lines = [name + each for each in (*moves, *sums * is_tame(x, y))]
        self.do(self.one(*lines, *[f"torch.add({source}, 1, out={name})"] * is_tame(y)))

    def cast(self, name, x):
        if x.dtype in PACKABLE and x.ndim in FORMATS and x.numel() and x.is_contiguous():
            arguments = f"({name}, {self.one(*FORMATS[x.ndim])})"
            is_whole = x.nbytes == x.untyped_storage().nbytes()
            self.do(f"cast_{arguments}") if is_whole and self.below(2) else self.let(f"cast{arguments}")

    def read(self, name, x):
        self.lines.append(self.one(f"yield read({name})", f"yield read({name})", "torch.npu.synchronize()"))

    def drop(self, name, x):
        self.names.remove(name)
        self.do(f"del {name}")

    def step(self):
        if not self.names:
            return self.new()
        weights = {
            "new": 1,
            "view": 10,
            "alias": 1,
            "compute": 2,
            "write": 8,
            "cast": 4,
            "read": 1,
            "drop": 1,
        }
        (kind,) = self.random.choices(list(weights), list(weights.values()))
        name = self.one(*self.names, *self.names[-3:])
        if self.scope[name].numel() <= 2000 or kind == "drop":
            getattr(self, kind)(name, self.scope[name])


def program(seed, length=40):
    """Source code that defines `check(mode)`, which fails if the npu reads anything else than the CPU."""
    writer = Writer(seed)
    while len(writer.lines) < length or not writer.names:
        writer.step()
    body = [*writer.lines, *(f"yield read({name})" for name in writer.names)]
    return f"""{PRELUDE}
def run(device):  # Seed {seed}
    {(chr(10) + "    ").join(body)}

def check(mode):
    with npujax.configure(mode=mode, chip="ideal", fallback="error"):
        torch.npu.config.allow_internal_format = {seed % 3 > 0}
        for number, (got, wanted) in enumerate(zip(run("npu"), run("cpu"), strict=True)):
            assert got == wanted, f"read {{number}}: {{got}} is not {{wanted}}"
"""


def check(seed, mode):
    """A failure carries the program as a note, ready to be run."""
    source = program(seed)
    try:
        exec(compile(f"{source}\ncheck({mode!r})", f"<seed {seed}>", "exec"), {})
    except BaseException as error:
        error.add_note(f"{source}\ncheck({mode!r})")
        raise
