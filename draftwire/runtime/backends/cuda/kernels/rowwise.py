"""Ops on one position at a time: norms, activations, and the two ends of routed experts."""

import triton
import triton.language as tl

from draftwire.sources.blocks import Activation

SILU, GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))
CLAMPED_SWIGLU = tl.constexpr(int(Activation.CLAMPED_SWIGLU))


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def inverse_rms(x, width, eps):
    return tl.rsqrt(tl.sum(x * x) / width + eps)


@triton.jit
def norm(x, weight, residual, out, width, eps, scale, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values, weights = tl.load(x + at, live, 0), tl.load(weight + columns, live)
    values = values * inverse_rms(values, width, eps) * weights
    if residual is not None:
        values += tl.load(residual + at, live)
    tl.store(out + at, values * scale, live)


@triton.jit
def gated(x, values, out, width, x_stride, x_step, values_stride, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    gate = tl.load(x + token * x_stride + columns * x_step, live, 0)
    value = tl.load(values + token * values_stride + columns, live, 0)
    if ACTIVATION == CLAMPED_SWIGLU:
        gate = tl.where(gate > 7, 7.0, gate)
        gate *= tl.sigmoid(1.702 * gate)
        value = tl.where(value > 7, 7.0, tl.where(value < -7, -7.0, value)) + 1
    elif ACTIVATION == SILU:
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == GELU:
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate = tl.sigmoid(gate)
    tl.store(out + token * width + columns, gate * value, live)


@triton.jit
def soft_cap(x, width, cap, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * width + columns
    tl.store(x, cap * tanh(tl.load(x, columns < width, 0) / cap), columns < width)


@triton.jit(do_not_specialize=["room", "tile_tokens"])
def route(
    scores,
    scales,
    shares,
    counts,
    tiles,
    members,
    room,
    tile_tokens,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Token t's choices, by ascending expert, are the pairs t * TOP_K and on. Each joins its expert's `members`.

    `members` is [experts, room], and `tiles` gets the place in it of each tile's first. `counts` has one for each
    expert and then that of the tiles. All three start as -1. The members' order is chance, and changes no result.
    """
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    free = experts < EXPERTS
    logits = tl.load(scores + token * EXPERTS + experts, free, -float("inf"))
    ranked = tl.where(logits == logits, logits, -float("inf"))  # NaN must still choose real experts
    for _ in range(TOP_K):
        best = tl.max(tl.where(free, ranked, -float("inf")))
        free &= experts != tl.min(tl.where(free & (ranked == best), experts, BLOCK))
    chosen = (experts < EXPERTS) & ~free
    weights = tl.exp(logits - tl.max(ranked))
    weights /= tl.sum(tl.where(chosen, weights, 0) if NORMALISED else weights)
    if scales is not None:
        weights *= tl.load(scales + experts, chosen, 0)
    pairs = token * TOP_K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(shares + pairs, weights, chosen)
    slots = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed") + 1
    tl.store(members + experts * room + slots, pairs, chosen)
    opens = chosen & (slots % tile_tokens == 0)
    numbers = tl.atomic_add(counts + EXPERTS + 0 * experts, 1, opens, sem="relaxed") + 1
    tl.store(tiles + numbers, experts * room + slots, opens)


@triton.jit
def combine(outputs, shares, residual, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    total = tl.zeros((BLOCK,), tl.float32) if residual is None else tl.load(residual + token * width + columns, live, 0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        total += tl.load(outputs + pair * width + columns, live, 0) * tl.load(shares + pair)
    tl.store(out + token * width + columns, total, live)
