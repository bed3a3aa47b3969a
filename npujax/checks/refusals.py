"""Matching a call against the table of what the chip refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.backend.private import suggest_memory_format, tree_leaves
from npujax.config import chips, settings
from npujax.formats.ids import INTERNAL, Format
from npujax.precision import Precision
from npujax.precision.cube import needs_fp32_cube
from npujax.runtime.recorder import recorder
from npujax.tensor.storage import storage_of


class _Call(NamedTuple):
    arguments: dict[str, Any]
    kind: Precision

    def tensors(self, name: str = "*") -> list[Tensor]:
        given = list(self.arguments.values()) if name == "*" else self.arguments.get(name)
        return [x for x in tree_leaves(given) if isinstance(x, Tensor) and not x.is_cpu]

    def dtypes(self, name: str) -> set[str]:
        found = [self.arguments.get(name)] if name == "dtype" else [x.dtype for x in self.tensors(name)]
        return {str(dtype).removeprefix("torch.") for dtype in found}


def _narrow_nz_weight(call: _Call) -> bool:
    *_, left, weight = call.tensors()
    packed = [storage_of(x).format is Format.FRACTAL_NZ for x in (left, weight)]
    return packed == [False, True] and 1 in weight.shape


def _channels_last(call: _Call) -> bool:
    """torch's own composites pass on the memory format that their input suggests, which is no request."""
    wanted = call.arguments.get("memory_format")
    asked = wanted in (torch.channels_last, torch.channels_last_3d)
    return asked and all(suggest_memory_format(x) != wanted for x in call.tensors("self"))


_TRAITS: dict[str, Callable[[_Call], bool]] = {
    "narrow NZ weight": _narrow_nz_weight,
    "channels last": _channels_last,
    "jit": lambda call: settings.current().jit_compile,
    "fp32 cube math": lambda call: needs_fp32_cube(call.kind, settings.current()),
    "internal format outside a matmul": lambda call: (
        call.kind is not Precision.MATMUL and any(storage_of(x).format in INTERNAL for x in call.tensors())
    ),
}


def check(op: str, arguments: dict[str, Any], kind: Precision = Precision.EXACT) -> None:
    """Raise if the chip would refuse this call. What torch allocates while it infers types is no call."""
    current = settings.current()
    if recorder.context.muted:
        return
    call, base = _Call(arguments, kind), op.partition("::")[2].partition(".")[0]
    for refusal in chips.REFUSALS:
        if (
            (base in refusal.ops if refusal.ops else kind is not Precision.EXACT)
            and current.chip.family in refusal.families
            and all(not call.dtypes(name).isdisjoint(dtypes) for name, dtypes in refusal.dtypes.items())
            and (refusal.trait is None or _TRAITS[refusal.trait](call))
        ):
            got = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.tensors())
            raise RuntimeError(
                f"{op}({got}): {current.chip.name} would refuse {refusal.what}. It accepts {refusal.accepts}. "
                f"NPUJAX_CHIP=ideal lifts this refusal. (Source: {refusal.source})"
            )
