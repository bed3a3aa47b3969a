"""CTC's lengths arrive as lists. They become a tensor here, so that new lengths compile nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npujax.backend.private import OpOverload
from npujax.dispatch import calls
from npujax.dispatch.define import host

Lengths = Sequence[int] | Tensor


def _checked_lengths(
    log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, blank: int
) -> tuple[Tensor, int]:
    """Both lists as one tensor, and the longest target."""
    heard, said = (x.tolist() if isinstance(x, Tensor) else list(x) for x in (input_lengths, target_lengths))
    if log_probs.ndim != 3 or not log_probs.numel() or not log_probs.is_floating_point():
        raise RuntimeError(
            f"ctc_loss: log_probs must be 3-D, float and not empty, got {list(log_probs.shape)}"
        )
    if targets.ndim not in (1, 2) or targets.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("ctc_loss: targets must be a 1-D or 2-D tensor of int32 or int64")
    frames, samples, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError("ctc_loss: blank must be in label range")
    if len(heard) != samples or len(said) != samples:
        raise RuntimeError(
            f"ctc_loss: input_lengths and target_lengths must be of size batch_size, {samples}"
        )
    if min(heard + said) < 0 or max(heard) > frames:
        raise RuntimeError(f"ctc_loss: lengths must not be negative, nor input_lengths above {frames}")
    if len(targets) != (sum(said) if targets.ndim == 1 else samples) or targets.shape[-1] < max(said):
        raise RuntimeError(f"ctc_loss: targets of size {list(targets.shape)} do not have lengths {said}")
    return torch.tensor([heard, said], dtype=torch.int64, device="cpu").to(log_probs.device), max(said)


@host("_ctc_loss")
def ctc_loss(
    op: OpOverload,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    lengths, longest = _checked_lengths(log_probs, targets, input_lengths, target_lengths, blank)
    return calls.run("npujax::ctc_loss", log_probs, targets.to(log_probs.device), lengths, longest, blank)


@host("_ctc_loss_backward")
def ctc_loss_backward(
    op: OpOverload,
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    neg_log_likelihood: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    lengths, _ = _checked_lengths(log_probs, targets, input_lengths, target_lengths, blank)
    operands = (grad, log_probs, targets.to(log_probs.device), lengths, log_alpha)
    return calls.run("npujax::ctc_loss_backward", *operands, blank, zero_infinity)
