"""Connectionist temporal classification, by the forward-backward algorithm in log space.

The states of a sample are its labels with a blank before, between and after them. At each frame a path stays
where it is, moves to the next state, or skips the blank between two different labels.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from npujax.lowering.checks import require
from npujax.lowering.registry import lowering


def _shifted(x: Array, by: int) -> Array:
    """Move log probabilities along the states."""
    return lax.pad(x, jnp.asarray(-jnp.inf, x.dtype), [(0, 0, 0), (by, -by, 0)])


def _either(*ways: Array) -> Array:
    return jax.nn.logsumexp(jnp.stack(ways), 0)


class _Lattice:
    """Arrays are indexed by frame, sample and state, as far as they depend on them."""

    def __init__(self, log_probs: Array, targets: Array, lengths: Array, states: int, blank: int) -> None:
        frames, samples, classes = log_probs.shape
        input_lengths, target_lengths = lengths[:, :, None]
        state = jnp.arange(states, dtype=jnp.int64)
        if targets.ndim == 1:
            starts = jnp.cumsum(target_lengths, 0) - target_lengths
        else:
            starts = jnp.arange(samples, dtype=jnp.int64)[:, None] * targets.shape[1]
        labels = jnp.append(targets.astype(jnp.int64), blank).at[starts + state // 2].get(mode="clip")
        used = state <= 2 * target_lengths
        self.symbols = jnp.where(used & (state % 2 == 1), labels, blank)
        known = (self.symbols >= 0) & (self.symbols < classes)
        require(known, RuntimeError, f"target {{}} is not one of the {classes} classes", self.symbols)
        self.emissions = jnp.where(used, jnp.take_along_axis(log_probs, self.symbols[None], 2), -jnp.inf)
        self.skips_to = self.symbols != jnp.roll(self.symbols, 2, 1)
        self.heard = jnp.arange(frames, dtype=jnp.int64)[:, None, None] < input_lengths
        certain, impossible = jnp.zeros(used.shape, log_probs.dtype), -jnp.inf
        self.first = jnp.where(state == 0, certain, impossible)
        self.last = jnp.where(used & (state >= 2 * target_lengths - 1), certain, impossible)

    def prefixes(self) -> Array:
        """The log probability of being in each state after each frame. Past a sample's end it stays as is."""

        def advance(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            emission, heard = frame
            skipped = jnp.where(self.skips_to, _shifted(alpha, 2), -jnp.inf)
            alpha = jnp.where(heard, _either(alpha, _shifted(alpha, 1), skipped) + emission, alpha)
            return alpha, alpha

        return lax.scan(advance, self.first, (self.emissions, self.heard))[1]

    def suffixes(self) -> Array:
        """The log probability of finishing from each state after each frame."""

        def retreat(beta: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            emission, heard = frame
            entered = beta + emission
            skipped = _shifted(jnp.where(self.skips_to, entered, -jnp.inf), -2)
            return jnp.where(heard, _either(entered, _shifted(entered, -1), skipped), beta), beta

        return lax.scan(retreat, self.last, (self.emissions, self.heard), reverse=True)[1]

    def loss(self, prefixes: Array) -> Array:
        return -jax.nn.logsumexp(prefixes[-1] + self.last, 1)


@lowering("npujax::ctc_loss", meta=False, wide=(1,))
def ctc_loss(
    log_probs: Array, targets: Array, lengths: Array, longest: int, blank: int
) -> tuple[Array, Array]:
    """`lengths` holds those of the inputs above those of the targets, of which `longest` is the maximum."""
    lattice = _Lattice(log_probs, targets, lengths, 2 * longest + 1, blank)
    prefixes = lattice.prefixes()
    return lattice.loss(prefixes), prefixes.swapaxes(0, 1)


@lowering("npujax::ctc_loss_backward", meta=False)
def ctc_loss_backward(
    grad: Array,
    log_probs: Array,
    targets: Array,
    lengths: Array,
    log_alpha: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    """As in torch, the gradient already includes that of the `log_softmax` which made `log_probs`."""
    lattice = _Lattice(log_probs, targets, lengths, log_alpha.shape[2], blank)
    prefixes = log_alpha.swapaxes(0, 1)
    loss = lattice.loss(prefixes)[:, None]
    visits = jnp.exp(prefixes + lattice.suffixes() + loss)
    sample = jnp.arange(len(loss), dtype=jnp.int64)[:, None]
    slopes = jnp.exp(log_probs) - jnp.zeros_like(log_probs).at[:, sample, lattice.symbols].add(visits)
    slopes = jnp.where(loss == jnp.inf, 0 if zero_infinity else jnp.nan, slopes * grad[:, None])
    return jnp.where(lattice.heard, slopes, 0)
