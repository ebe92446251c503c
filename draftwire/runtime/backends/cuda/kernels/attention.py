"""Paged attention: `place` writes the cache, `attend` reads it in lanes, and `merge` joins the lanes.

Keys go in splits of a fixed size, counted from position 0, and split s belongs to lane s % LANES. A lane folds its
splits in order, and one that a query cannot see changes no bit. So a query's sums depend on its position alone.

A block table holds the addresses of a row's pages, in units of `ALIGNMENT` bytes.
"""

import triton
import triton.language as tl

from draftwire.runtime.backends.cuda.kernels.rowwise import inverse_rms, tanh
from draftwire.runtime.cache.kv_layout import INT16_NORM
from draftwire.runtime.cache.state import PAGE_TOKENS

PAGE, ALIGNMENT, LANES = tl.constexpr(PAGE_TOKENS), tl.constexpr(64), tl.constexpr(16)
NORM = tl.constexpr(INT16_NORM)
TOKEN_WORDS = tl.constexpr(2)
"""A token's position, or -1 for padding, and the page that it goes to."""
TILE_WORDS = tl.constexpr(6)
"""A tile's first query in its row; the row's first token, count, length and start; the place of its page 0."""


@triton.jit
def _half(pages, layer, head, half, TYPE: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Return the address of one head's keys (half 0) or values (half 1) in each page. `KVLayout` defines them."""
    SCALES: tl.constexpr = 32 // TYPE.primitive_bitwidth if TYPE.is_int() else 0
    starts = tl.multiple_of((pages * ALIGNMENT).to(tl.pointer_type(TYPE)), ALIGNMENT)
    return starts + ((layer * KV_HEADS + head) * 2 + half) * ((WIDTH + SCALES) * PAGE)


@triton.jit
def _scales(halves, slots, WIDTH: tl.constexpr):
    return (halves + WIDTH * PAGE).to(tl.pointer_type(tl.float32)) + slots


@triton.jit
def _paired(rows, columns):
    """Return where an integer lies in its half. The two numbers that a CPU sums in one instruction are side by side."""
    return (rows // 2 * PAGE + columns) * 2 + rows % 2


@triton.jit
def _store(half, slot, x, float_places, integer_places, live, WIDTH: tl.constexpr):
    TYPE: tl.constexpr = half.dtype.element_ty
    if TYPE.is_int():
        scale = (tl.max(tl.abs(x)) / 127 if TYPE.primitive_bitwidth == 8 else tl.sqrt(tl.sum(x * x)) / NORM) + 1e-20
        tl.store(_scales(half, slot, WIDTH), scale + 0 * tl.sum(x))  # the sum keeps a NaN, which the maximum may drop
        tl.store(half + integer_places, tl.floor(x / scale + 0.5).to(TYPE), live)
    else:
        tl.store(half + float_places, x, live)


@triton.jit
def _apply_rope(source, weight, rotary, eps, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)
    turns, partners = dims < 2 * HALF, tl.where(dims < HALF, dims + HALF, dims - HALF)
    own, other = tl.load(source + dims, dims < DIM, 0), tl.load(source + partners, turns, 0)
    if weight is not None:
        factor = inverse_rms(own, DIM, eps)
        own = own * factor * tl.load(weight + dims, dims < DIM, 0)
        other = other * factor * tl.load(weight + partners, turns, 0)
    rotary += tl.minimum(dims, partners)
    return own * tl.load(rotary, turns, 1) + tl.where(dims < HALF, -other, other) * tl.load(rotary + HALF, turns, 0)


@triton.jit(do_not_specialize=["layer"])
def place(
    qkv,
    q_norm,
    k_norm,
    rotary,
    tokens,
    queries,
    layer,
    eps,
    STORED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_ROWS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Norm and rotate one head of one token. A query goes to `queries`, and a key or a value to its page."""
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    source, live = qkv + (token * tl.num_programs(1) + head) * DIM, dims < DIM
    rotary += token * ROTARY_ROWS * HALF
    position, page = tl.load(tokens + token * TOKEN_WORDS), tl.load(tokens + token * TOKEN_WORDS + 1)
    if head < HEADS:
        query = _apply_rope(source, q_norm, rotary + (ROTARY_ROWS - 2) * HALF, eps, DIM, HALF, BLOCK)
        tl.store(queries + (token * HEADS + head) * DIM + dims, query, live)
    elif position >= 0:
        slot = position % PAGE
        half = _half(page, layer, (head - HEADS) % KV_HEADS, (head - HEADS) // KV_HEADS, STORED, KV_HEADS, WIDTH)
        if head < HEADS + KV_HEADS:
            key = _apply_rope(source, k_norm, rotary, eps, DIM, HALF, BLOCK)
            _store(half, slot, key, dims * PAGE + slot, _paired(dims, slot), live, WIDTH)
        else:
            value = tl.load(source + dims, live, 0)
            if VALUE_NORM:
                value *= inverse_rms(value, DIM, eps)
            _store(
                half, slot, value, slot * WIDTH + dims, _paired(dims // PAGE * PAGE + slot, dims % PAGE), live, WIDTH
            )


@triton.jit
def _splits(first, last, lane, WINDOW: tl.constexpr, SPLIT: tl.constexpr):
    """Return a lane's first split for the queries at positions `first` to `last`, and the end of their splits."""
    lowest = tl.maximum(first - WINDOW + 1, 0) // SPLIT if WINDOW else 0
    return lowest + (lane - lowest & LANES - 1), (last + SPLIT) // SPLIT


@triton.jit
def _pages(table, at, start, last):
    """Return each position's page. One that the row lacks reads as its nearest, and is masked as any unseen key is."""
    return tl.load(table + tl.minimum(tl.maximum(at // PAGE, start // PAGE), last // PAGE))


@triton.jit
def _load_pairs(addresses, live):
    """Load [rows / 2, columns * 2] integers whose rows are interleaved in pairs, and return them as [rows, columns]."""
    ROWS: tl.constexpr = addresses.shape[0] * 2
    COLUMNS: tl.constexpr = addresses.shape[1] // 2
    addresses = tl.max_contiguous(tl.multiple_of(addresses, (1, ALIGNMENT)), (1, 2 * PAGE))
    pairs = tl.reshape(tl.load(addresses, live, 0), (ROWS // 2, COLUMNS, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 1)), (ROWS, COLUMNS))


@triton.jit(do_not_specialize=["layer"])
def attend(
    queries,
    tiles,
    tables,
    partial,
    statistics,
    layer,
    scale,
    STORED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attend for one lane of one tile. A row's queries are its tokens times the heads that share this KV head."""
    SHARING: tl.constexpr = HEADS // KV_HEADS
    TYPE: tl.constexpr = queries.dtype.element_ty
    tile, head, lane = tiles + tl.program_id(0) * TILE_WORDS, tl.program_id(1), tl.program_id(2)
    first, token, count = tl.load(tile).to(tl.int32), tl.load(tile + 1), tl.load(tile + 2).to(tl.int32)
    length, start, table = tl.load(tile + 3).to(tl.int32), tl.load(tile + 4).to(tl.int32), tables + tl.load(tile + 5)
    last = length + tl.minimum((first + QUERIES - 1) // SHARING, count - 1)
    begin, end = _splits(length + first // SHARING, last, lane, WINDOW, SPLIT)
    if begin >= end:
        return
    own, dims = first + tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    live, positions = own < count * SHARING, length + own // SHARING
    places = (token + own // SHARING) * HEADS + head * SHARING + own % SHARING
    inside = live[:, None] & (dims < DIM)
    query = tl.load(queries + places[:, None] * DIM + dims, inside, 0)
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
    for split in range(begin, end, LANES):
        at = split * SPLIT + tl.arange(0, SPLIT)
        pages = _pages(table, at, start, last)
        key_halves, slots = _half(pages, layer, head, 0, STORED, KV_HEADS, WIDTH), tl.arange(0, SPLIT) % PAGE
        value_halves = _half(pages, layer, head, 1, STORED, KV_HEADS, WIDTH)
        written = (at <= last) & (at >= start)  # an unwritten value may be NaN, which a weight of zero would not hide
        if STORED.is_int():
            # Each pair is loaded whole, with its neighbours, and is then taken apart.
            pairs, columns = tl.arange(0, BLOCK // 2)[:, None], tl.arange(0, 2 * SPLIT)
            halves = _half(
                _pages(table, split * SPLIT + columns // 2, start, last), layer, head, 0, STORED, KV_HEADS, WIDTH
            )
            keys = _load_pairs((halves + columns % (2 * PAGE))[None, :] + pairs * 2 * PAGE, 2 * pairs < DIM)
            keys = (keys * tl.load(_scales(key_halves, slots, WIDTH))[None, :]).to(TYPE)
            evens, places_in_row = 2 * tl.arange(0, SPLIT // 2), tl.arange(0, 2 * BLOCK)[None, :]
            halves = _half(_pages(table, split * SPLIT + evens, start, last), layer, head, 1, STORED, KV_HEADS, WIDTH)
            offsets = places_in_row // (2 * PAGE) * PAGE * PAGE + places_in_row % (2 * PAGE)
            values = _load_pairs((halves + evens % PAGE * PAGE)[:, None] + offsets, places_in_row < 2 * WIDTH)
            values = (values * tl.load(_scales(value_halves, slots, WIDTH), written, 0)[:, None]).to(TYPE)
        else:
            keys = (key_halves + slots)[None, :] + dims[:, None] * PAGE
            keys = tl.max_contiguous(tl.multiple_of(keys, (1, ALIGNMENT)), (1, PAGE))  # or each is loaded alone
            keys = tl.load(keys, dims[:, None] < DIM, 0)
            values = tl.load((value_halves + slots * WIDTH)[:, None] + dims, written[:, None] & (dims < WIDTH), 0)
        scores = tl.dot(query, keys, input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * tanh(scores / CAP)
        seen = at <= positions[:, None]
        if WINDOW:
            seen &= at > positions[:, None] - WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(TYPE), values, mixed * kept[:, None], input_precision="ieee")
    places = places * LANES + lane
    tl.store(partial + places[:, None] * DIM + dims, mixed, inside)
    tl.store(statistics + 2 * places, top, live)
    tl.store(statistics + 2 * places + 1, total, live)


@triton.jit
def merge(
    partial,
    statistics,
    sinks,
    tokens,
    out,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, lanes, dims = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, BLOCK)
    query, position = token * tl.num_programs(1) + tl.program_id(1), tl.load(tokens + token * TOKEN_WORDS).to(tl.int32)
    begin, end = _splits(position, position, lanes, WINDOW, SPLIT)
    places, used = query * LANES + lanes, begin < end
    tops, totals = tl.load(statistics + 2 * places, used, -1e30), tl.load(statistics + 2 * places + 1, used, 0)
    mixed = tl.load(partial + places[:, None] * DIM + dims, used[:, None] & (dims < DIM), 0)
    weights = tl.exp(tops - tl.max(tops))
    total = tl.where(position < 0, 1, tl.sum(totals * weights))
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)) - tl.max(tops))
    tl.store(out + query * DIM + dims, tl.sum(mixed * weights[:, None], 0) / total, dims < DIM)
