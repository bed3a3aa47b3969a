"""Holding a fused op to a formula in plain torch."""

import torch
from torch.utils._pytree import tree_leaves

from against_cpu import check


def against(op, formula, *args, **options):
    """`op` gets the arguments on the npu, and `formula` on the CPU. The options are those of `check`."""

    def either(*moved):
        on_cpu = next(x for x in tree_leaves(moved) if isinstance(x, torch.Tensor)).is_cpu
        return (formula if on_cpu else op)(*moved)

    check(either, *args, **options)


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def int8(x):
    return x.round().clamp(-128, 127).to(torch.int8)


def int4(x):
    """Packed into int32, two to a byte."""
    nibbles = x.float().round().clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def by_rows(x, top=127, narrow=int8):
    """Symmetric dynamic quantisation."""
    scale = x.float().abs().amax(-1) / top
    return narrow((x.float() / scale[..., None]).nan_to_num()), scale
