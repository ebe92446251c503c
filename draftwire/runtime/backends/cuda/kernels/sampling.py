"""Keyed sampling: `truncate` finds what a row keeps, `score` adds the noise to slices of it, `choose` takes the best.

docs/protocol.md defines the noise. Logits are never specialised on their alignment, which would reorder the sums.
"""

import triton
import triton.language as tl

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
COLUMNS = tl.constexpr(1 << 24)
"""The most columns that a rank can encode."""
LOWEST = tl.constexpr(-(1 << 60))
PICK_WORDS = tl.constexpr(8)
"""Temperature, top-p and the lowest score that min-p keeps, as fp64; top-k, seed, position and two banned columns."""


@triton.jit
def _mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


@triton.jit
def gumbel(seed, position, ids):
    key = _mix(_mix(seed.to(tl.uint64) + GOLDEN) + (position + 1).to(tl.uint64) * GOLDEN)
    bits = _mix(key + (ids + 1).to(tl.uint64) * GOLDEN)
    return -tl.log(-tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52))


@triton.jit
def _setting(pick, INDEX: tl.constexpr):
    return tl.load(pick + INDEX).to(tl.float64, bitcast=True)


@triton.jit
def _allowed(logits, pick, columns, width):
    banned = (columns == tl.load(pick + 6).to(tl.int32)) | (columns == tl.load(pick + 7).to(tl.int32))
    return tl.load(logits + columns, (columns < width) & ~banned, -float("inf"))


@triton.jit
def _rank(values, columns):
    """Return a sort key that rises with the logit, and among equal logits falls with the column."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 ties with +0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) * COLUMNS + (COLUMNS - 1 - columns)


@triton.jit
def _mass_above(logits, pick, width, edge, top, sharpness, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """Return the count or weight of the ranks from `edge` up, the lowest of them, and the highest of the others."""
    mass = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), -LOWEST, tl.int64), tl.full((BLOCK,), LOWEST, tl.int64)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = _allowed(logits, pick, columns, width)
        ranks = _rank(values, columns)
        kept = ranks >= edge
        mass += tl.where(kept, tl.exp((values - top) * sharpness) if WEIGHED else 1.0, 0.0)
        above, below = tl.where(kept, tl.minimum(above, ranks), above), tl.where(kept, below, tl.maximum(below, ranks))
    return tl.sum(mass.to(tl.float64)), tl.min(above), tl.max(below)


@triton.jit
def _find_cutoff(logits, pick, width, low, need, top, sharpness, WEIGHED: tl.constexpr, BLOCK: tl.constexpr):
    """Bisect for the highest rank from which up the mass reaches `need`. Each step lands on a rank that occurs."""
    high = _rank(top, 0)
    while low < high:
        mass, above, below = _mass_above(
            logits, pick, width, low + (high - low + 1) // 2, top, sharpness, WEIGHED, BLOCK
        )
        enough = (mass >= need) & (mass > 0)
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit(do_not_specialize_on_alignment=["logits"])
def truncate(logits, picks, tops, edges, width, BLOCK: tl.constexpr):
    """Find a row's highest logit, with infinity for NaN, and the lowest rank that top-k and top-p keep."""
    row = tl.program_id(0).to(tl.int64)
    logits, pick = logits + row * width, picks + row * PICK_WORDS
    highest = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, width, BLOCK):
        values = _allowed(logits, pick, first + tl.arange(0, BLOCK), width)
        highest = tl.maximum(highest, tl.where(values == values, values, float("inf")))
    top, edge = tl.max(highest), tl.full((), LOWEST, tl.int64)
    temperature, top_p, top_k = _setting(pick, 0), _setting(pick, 1), tl.load(pick + 3)
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        sharpness = tl.minimum(1 / temperature, 1e30).to(tl.float32)
        if (top_k > 0) & (top_k < width):
            edge = _find_cutoff(logits, pick, width, edge, top_k.to(tl.float64), top, sharpness, False, BLOCK)
        if top_p < 1:
            total, edge, _ = _mass_above(logits, pick, width, edge, top, sharpness, True, BLOCK)
            edge = _find_cutoff(logits, pick, width, edge, top_p * total, top, sharpness, True, BLOCK)
    tl.store(tops + row, top)
    tl.store(edges + row, edge)


@triton.jit(do_not_specialize=["has_ids"], do_not_specialize_on_alignment=["logits"])
def score(logits, picks, tops, edges, ids, has_ids, slices, width, BLOCK: tl.constexpr):
    """Add noise to a slice, and find its best score, that token, and the weight of all scores against the best."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pick = picks + row * PICK_WORDS
    values, tokens = _allowed(logits + row * width, pick, columns, width), columns.to(tl.int64)
    if has_ids:
        tokens = tl.load(ids + columns, columns < width, 0)
    scores, temperature = values.to(tl.float64) - tl.load(tops + row).to(tl.float64), _setting(pick, 0)
    kept = (_rank(values, columns) >= tl.load(edges + row)) & (scores >= _setting(pick, 2))
    if temperature > 0:
        scores += temperature * gumbel(tl.load(pick + 4), tl.load(pick + 5), tokens)
    scores = tl.where(kept, scores, -float("inf"))
    best = tl.max(scores)
    slices += (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(slices, best)
    tl.store(slices + 1, tl.min(tl.where(scores == best, tokens, -LOWEST)).to(tl.float64))
    tl.store(slices + 2, tl.sum(tl.where(scores > -float("inf"), tl.exp((scores - best).to(tl.float32)), 0)))


@triton.jit
def choose(slices, tops, out, count, BLOCK: tl.constexpr):
    """Choose the best slice. `out` is [rows, 2]: the token, or -1, and the bits of its confidence as fp64."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slices, live = slices + (row * count + each) * 3, each < count
    scores, usable = tl.load(slices, live, -float("inf")), tl.abs(tl.load(tops + row)) < float("inf")
    best = tl.max(scores)
    token = tl.min(tl.where(scores == best, tl.load(slices + 1, live, 0).to(tl.int64), -LOWEST))
    rivals = tl.sum(tl.load(slices + 2, live, 0) * tl.exp(scores - best))
    tl.store(out + 2 * row, tl.where(usable, token, -1))
    tl.store(out + 2 * row + 1, tl.where(usable, 1 / rivals, 0).to(tl.int64, bitcast=True))


@triton.jit(do_not_specialize_on_alignment=["logits"])
def logsumexp(logits, out, width, BLOCK: tl.constexpr):
    logits += tl.program_id(0).to(tl.int64) * width
    highest, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.load(logits + columns, columns < width, -float("inf")))
    top = tl.max(highest)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(logits + columns, columns < width, -float("inf")) - top)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(total)))
