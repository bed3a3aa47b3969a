"""What all the attention ops share: layouts, sequences, masks, and a softmax in blocks of queries.

Queries, keys and values are brought to [batch, head, token, feature]. Packed sequences are a batch of one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from npujax.lowering import checks
from npujax.lowering.by_name import expect, unsupported

MAX_SCORES = 1 << 24
"""Past this many scores, the queries are taken a block at a time."""
COMPRESSED = (2048, 2048)
"""The size of the triangle that stands for a causal or band mask of any size."""


def _axes(layout: str) -> str:
    return layout.replace("T", "S").replace("H", "ND")


def from_layout(name: str, x: Array, layout: str, heads: int | None) -> Array:
    """A layout names the axes: Batch, Sequence or packed Tokens, and Hidden or its N heads of size D."""
    rank = len(layout)
    expect(x.ndim == rank, f"{name} must have {rank} dimensions in {layout}, but has size {x.shape}")
    if layout.endswith("H"):
        expect(
            heads and heads > 0 and x.shape[-1] % heads == 0,
            f"{name} of size {x.shape} does not split into {heads} heads",
        )
        assert heads
        x = x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)
    axes = _axes(layout)
    x, axes = (x, axes) if "B" in axes else (x[None], f"B{axes}")
    x = x.transpose([axes.index(axis) for axis in "BNSD"])
    expect(heads is None or x.shape[1] == heads, f"{name} has {x.shape[1]} heads in {layout}, not {heads}")
    return x


def to_layout(x: Array, layout: str) -> Array:
    x, axes = (x, "BNSD") if "B" in layout else (x[0], "NSD")
    x = x.transpose([axes.index(axis) for axis in _axes(layout)])
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]) if layout.endswith("H") else x


def with_rotary(name: str, x: Array, rotary: Array) -> Array:
    sizes = f"{name} {x.shape} and {name}_rope {rotary.shape}"
    expect(x.shape[:3] == rotary.shape[:3], f"{sizes}, seen as BNSD, may differ only in their head size")
    return jnp.concatenate([x, rotary], -1)


def end_to_end(x: Array) -> Array:
    """A batch as a single row, for `Tokens.flattened`."""
    return x.swapaxes(0, 1).reshape(1, x.shape[1], x.shape[0] * x.shape[2], x.shape[3])


class Tokens(NamedTuple):
    """For each [batch, token], its sequence and its position in it. Padding lies past its length."""

    sequence: Array
    position: Array
    lengths: Array

    @property
    def is_real(self) -> Array:
        return self.position < self.lengths[self.sequence]

    def flattened(self) -> Tokens:
        return Tokens(self.sequence.reshape(1, -1), self.position.reshape(1, -1), self.lengths)


def padded(name: str, x: Array, lengths: Array | None = None) -> Tokens:
    """One sequence in each row of the batch. A single length serves all."""
    batch, _, size, _ = x.shape
    if lengths is None or not lengths.size:
        lengths = jnp.full(batch, size)
    else:
        count = lengths.size
        expect(count == 1 or count >= batch, f"{name} has {count} lengths for a batch of {batch}")
        lengths = jnp.broadcast_to(lengths.reshape(-1)[:batch], (batch,))
        message = f"{name} has the length {{}}, but there is room for {size} tokens"
        checks.require((lengths >= 0) & (lengths <= size), RuntimeError, message, lengths)
    sequence, position = (lax.broadcasted_iota(jnp.int32, (batch, size), axis) for axis in (0, 1))
    return Tokens(sequence, position, lengths.astype(jnp.int32))


def packed(name: str, size: int, ends: Array | None) -> Tokens:
    """Sequences that follow one another, given by their running total. Zeros at its end are unused."""
    expect(
        ends is not None and ends.ndim == 1 and ends.size, f"packed sequences need {name}, in one dimension"
    )
    assert ends is not None
    expect(ends.dtype.kind in "iuf", f"{name} must hold integers, not {ends.dtype}")
    highest = lax.cummax(ends).astype(jnp.int32)
    message = f"{name} must add up to at most {size} tokens and never step back, but reaches {{}}"
    never_back = (ends == highest) | (ends == 0)
    checks.require(never_back & (ends >= 0) & (ends <= size), RuntimeError, message, ends)
    lengths, token = jnp.diff(highest, prepend=0).astype(jnp.int32), jnp.arange(size, dtype=jnp.int32)
    sequence = (token[:, None] >= highest[:-1]).sum(1, dtype=jnp.int32)
    return Tokens(sequence[None], (token - (highest - lengths)[sequence])[None], lengths)


class Grid(NamedTuple):
    """The coordinates of a block of scores. They broadcast to [batch, head, query, key]."""

    sequence: Array
    head: Array
    row: Array
    """Where the query lies along its axis."""
    i: Array
    """The query's position in its sequence."""
    j: Array
    """The key's position in its sequence."""
    query_length: Array
    key_length: Array

    @property
    def distance(self) -> Array:
        """How far the key lies behind the query, when the two sequences end together."""
        return self.i + self.key_length - self.query_length - self.j

    def pick(self, table: Array) -> Array:
        """From a table that is indexed by the last of [sequence, head, i, j], or broadcasts along them."""
        indices = (self.sequence, self.head, self.i, self.j)[-table.ndim :]
        return table.at[tuple(0 if n == 1 else at for n, at in zip(table.shape, indices))].get(mode="clip")


Edit = Callable[[Array, Grid], Array]
"""Changes a block of scores."""


def hiding(hidden: Callable[[Grid], Array]) -> Edit:
    return lambda scores, grid: jnp.where(hidden(grid), -jnp.inf, scores)


def scaling(scale: float) -> Edit:
    return lambda scores, grid: scores * scale


def rounding_to_half(scores: Array, grid: Grid) -> Array:
    """What a kernel's high-performance mode does. The gradient is not rounded."""
    return scores + lax.stop_gradient(scores.astype(jnp.float16).astype(scores.dtype) - scores)


def adding(table: Array) -> Edit:
    return lambda scores, grid: scores + grid.pick(table).astype(scores.dtype)


def check_table(
    name: str, table: Array, heads: int, queries: Tokens, keys: Tokens, *, is_packed: bool
) -> None:
    """That `Grid.pick` finds every score in it. For packed sequences this depends on their lengths."""
    expect(table.dtype.kind != "c", f"{name} cannot be complex")
    expect(2 <= table.ndim <= 4, f"{name} must have 2 to 4 dimensions, but has size {table.shape}")
    batch, n, rows, columns = (1,) * (4 - table.ndim) + table.shape
    wanted = (queries.lengths.size, heads, queries.position.shape[1], keys.position.shape[1])
    fits = batch in (1, wanted[0]) and n in (1, heads)
    if is_packed:
        fits = fits and 0 not in table.shape
        covered = ((queries.lengths <= rows) | (rows == 1)) & (keys.lengths <= columns)
        checks.require(
            covered, RuntimeError, f"{name} of size {table.shape} is too small for the longest sequence"
        )
    else:
        fits = fits and (rows == 1 or rows >= wanted[2]) and columns >= wanted[3]
    expect(fits, f"{name} of size {table.shape} does not cover scores of size {wanted}")


def check_triangle(name: str, mask: Array) -> None:
    """A kernel cuts pieces out of a compressed mask, so no result is defined for any other content."""
    expect(mask.ndim > 1 and mask.shape[-2] == mask.shape[-1], f"{name} of size {mask.shape} is not square")
    is_right = (mask == 0) == jnp.tri(mask.shape[-1], dtype=bool)
    checks.require(is_right, RuntimeError, f"{name} must be nonzero above its diagonal, and nowhere else")


def sparse_mask(
    mask: Array, mode: int, before: int, after: int, check: Callable[[Array], None], cut: Array | int = 0
) -> Edit:
    """Ascend's `sparse_mode`. The mask is nonzero where a key is hidden, and a full one is `check`ed.

    Modes 7 and 8 are 3 and 2, but for the sequence `cut`. Another card has some of its queries, so it is a band.
    """
    is_byte = mask.dtype.kind in "biu" and mask.dtype.itemsize == 1
    expect(is_byte, f"atten_mask must be bool or 8-bit, not {mask.dtype}")
    before, after = (max(min(n, 2**31 - 1), 1 - 2**31) for n in (before, after))

    def outside(distance: Array) -> Array:
        return (distance > before) | (distance < -after)

    if mode in (0, 1):
        check(mask)
        return hiding(lambda grid: (grid.pick(mask) != 0) | (mode == 0 and outside(grid.i - grid.j)))
    if mode not in (2, 3, 4, 7, 8):
        unsupported(f"sparse_mode={mode}")
    expect(
        mask.shape[-2:] == COMPRESSED and mask.size == math.prod(COMPRESSED),
        f"sparse_mode {mode} takes a triangular atten_mask of size {COMPRESSED}, but got {mask.shape}",
    )
    check_triangle("atten_mask", mask)

    def hidden(grid: Grid) -> Array:
        if mode == 4:
            return outside(grid.distance)
        ahead = grid.j > grid.i if mode in (2, 8) else grid.distance < 0
        return ahead if mode < 4 else jnp.where(grid.sequence == cut, outside(grid.distance), ahead)

    return hiding(hidden)


def tree_mask(mask: Array, queries: Tokens, is_packed: bool) -> Edit:
    """The last keys are the queries' own, and a square for each sequence says which of those are hidden."""
    squares = queries.lengths**2
    if is_packed:
        expect(mask.ndim == 1, f"a packed tree mask is a vector, but got size {mask.shape}")
        message = f"the tree mask has {mask.size} elements, but the squares of the lengths add up to {{}}"
        checks.require(squares.sum() <= mask.size, RuntimeError, message, squares.sum())
    else:
        wanted = (*queries.position.shape, queries.position.shape[1])
        expect(mask.shape == wanted, f"a tree mask must have size {wanted}, but got {mask.shape}")

    def hidden(grid: Grid) -> Array:
        own = grid.j - (grid.key_length - grid.query_length)
        start = (squares.cumsum() - squares)[grid.sequence]
        at = (start + grid.i * grid.query_length + own,) if is_packed else (grid.sequence, grid.i, own)
        return (own >= 0) & (mask.at[at].get(mode="clip") != 0)

    return hiding(hidden)


class Attended(NamedTuple):
    output: Array
    peak: Array
    """Each query's highest score, as [batch, head, query, 1]."""
    total: Array
    """Its sum of `exp(score - peak)`."""

    @property
    def log_sum_exp(self) -> Array:
        return self.peak + jnp.log(self.total)


def _in_blocks(fn: Callable[..., Attended], per_query: int, *xs: Array) -> Attended:
    """Map over blocks of axis 2. The derivative recomputes each block, so only one is ever in memory."""
    length = xs[0].shape[2]
    if export.is_symbolic_dim(length * per_query) or length * per_query <= MAX_SCORES:
        return fn(*xs)
    count = math.ceil(length / max(MAX_SCORES // per_query, 1))
    size = math.ceil(length / count)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, count * size - length), (0, 0)], "edge")
        return jnp.moveaxis(x.reshape(*x.shape[:2], count, size, x.shape[3]), 2, 0)

    def join(y: Array) -> Array:
        return jnp.moveaxis(y, 0, 2).reshape(*y.shape[1:3], count * size, y.shape[4])[:, :, :length]

    return jax.tree.map(join, lax.map(jax.checkpoint(lambda blocks: fn(*blocks)), [split(x) for x in xs]))


def attend(
    query: Array,
    key: Array,
    value: Array,
    queries: Tokens,
    keys: Tokens,
    edits: Sequence[Edit],
    *,
    sink: Array | None = None,
    weigh: Edit | None = None,
    statistics: Sequence[Array] = (),
) -> Attended:
    """A query sees the keys of its own sequence that `edits` leave visible. With none, it gives zeros.

    `sink` is one more score for each head, which has no value. `weigh` drops or rounds the weights of the
    values, once they are summed. `statistics` are a peak and a total to normalise by, when these keys are
    only some of those that the softmax is over.
    """
    (batch, heads, length, width), groups = query.shape, key.shape[1]
    sizes_match = key.shape[:3] == value.shape[:3] and key.shape[0] == batch and key.shape[3] == width
    expect(
        sizes_match and groups and heads % groups == 0,
        f"query {query.shape}, key {key.shape} and value {value.shape}, seen as BNSD, do not match",
    )
    expect(queries.lengths.shape == keys.lengths.shape, "queries and keys must have as many sequences")
    expect(sink is None or sink.shape == (heads,), f"the sink must have size ({heads},)")
    expect(query.dtype.kind != "c", "attention takes no complex numbers")
    key = key.astype(query.dtype)
    value = jnp.where(keys.is_real[:, None, :, None], value, 0).astype(query.dtype)
    key_sequence = jnp.where(keys.is_real, keys.sequence, -1)[:, None, None]

    def by_group(x: Array) -> Array:
        return x.reshape(batch, groups, heads // groups * x.shape[2], x.shape[3])

    def block(query: Array, row: Array, sequence: Array, i: Array, *given: Array) -> Attended:
        shape = query.shape[:3]
        head, j = jnp.arange(heads).reshape(1, heads, 1, 1), keys.position[:, None, None]
        grid = Grid(sequence, head, row, i, j, queries.lengths[sequence], keys.lengths[sequence])
        scores = (by_group(query) @ key.mT).reshape(*shape, key.shape[2])
        for edit in edits:
            scores = edit(scores, grid)
        scores = jnp.where((sequence == key_sequence) & (i < grid.query_length), scores, -jnp.inf)
        extra: Any = -jnp.inf if sink is None else sink.astype(scores.dtype)[:, None, None]
        highest = scores.max(-1, keepdims=True, initial=-jnp.inf)
        peak = given[0] if given else lax.stop_gradient(jnp.maximum(highest, extra))
        shift = jnp.where(jnp.isneginf(peak), 0, peak)
        powers = jnp.exp(scores - shift)
        total = powers.sum(-1, keepdims=True) + jnp.exp(extra - shift)
        mixed = by_group(powers if weigh is None else weigh(powers, grid)) @ value
        divisor = given[1] if given else total
        output = mixed.reshape(*shape, value.shape[3]) / jnp.where(divisor == 0, 1, divisor)
        return Attended(output, peak, total)

    columns = [x[:, None, :, None] for x in (jnp.arange(length)[None], queries.sequence, queries.position)]
    return _in_blocks(block, batch * heads * key.shape[2], query, *columns, *statistics)
