"""The gated DeltaNet recurrence, step by step: a chunked scan would give other bits for other chunks."""

import triton
import triton.language as tl

ROW_WORDS = tl.constexpr(8)
"""The addresses of a row's state, past, settled and kept; its past inputs, count, settle and first token."""


@triton.jit
def _input(index, past, new, known, layers, WIDTH: tl.constexpr):
    """Return the address of a row's input, which is among the `known` past ones or in this pass."""
    old, fresh = (past + index * layers * WIDTH).to(tl.int64), (new + (index - known) * WIDTH).to(tl.int64)
    return tl.where(index < known, old, fresh).to(tl.pointer_type(tl.float32))


@triton.jit
def _convolved(step, past, new, known, layers, taps, columns, live, SPEC: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    TAPS: tl.constexpr = SPEC.kernel
    for tap in tl.static_range(TAPS):
        inputs = tl.load(_input(step + tap, past, new, known, layers, SPEC.width) + columns, live, 0)
        total += inputs * tl.load(taps + tap * SPEC.channels + columns, live, 0)
    return total * tl.sigmoid(total)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["layer", "layers"])
def recur(x, rows, taps, rate, bias, out, layer, layers, SPEC: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr):
    """Run the recurrence for `VALUES` columns of the state of one head of one row."""
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    row, head = rows + tl.program_id(0) * ROW_WORDS, tl.program_id(1)
    known, count, settle, token = tl.load(row + 4), tl.load(row + 5), tl.load(row + 6), tl.load(row + 7)
    if count == 0:
        return
    past, new = tl.load(row + 1).to(FLOATS) + layer * SPEC.width, x + token * SPEC.width
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < SPEC.key_dim, values < SPEC.value_dim
    cells = ((layer * SPEC.value_heads + head) * SPEC.key_dim + keys[:, None]) * SPEC.value_dim + values
    inside = is_key[:, None] & is_value
    state, settled = tl.load(tl.load(row).to(FLOATS) + cells, inside, 0), tl.load(row + 2).to(FLOATS)
    key_head = head % SPEC.key_heads if SPEC.tiled else head // (SPEC.value_heads // SPEC.key_heads)
    q_columns = key_head * SPEC.key_dim + keys
    k_columns, own = q_columns + SPEC.key_heads * SPEC.key_dim, head * SPEC.value_dim + values
    v_columns = own + 2 * SPEC.key_heads * SPEC.key_dim
    own_rate, own_bias, replayed = tl.load(rate + head), tl.load(bias + head), known - SPEC.kernel + 1
    for step in range(replayed + count):
        query = _convolved(step, past, new, known, layers, taps, q_columns, is_key, SPEC)
        key = _convolved(step, past, new, known, layers, taps, k_columns, is_key, SPEC)
        value = _convolved(step, past, new, known, layers, taps, v_columns, is_value, SPEC)
        gates = _input(step + SPEC.kernel - 1, past, new, known, layers, SPEC.width) + SPEC.channels + head
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * SPEC.key_dim**-0.5
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.exp(own_rate * _softplus(tl.load(gates + SPEC.value_heads) + own_bias))
        state += key[:, None] * ((value - tl.sum(key[:, None] * state, 0)) * tl.sigmoid(tl.load(gates)))
        if step >= replayed:
            target = out + (token + step - replayed) * (SPEC.value_heads * SPEC.value_dim) + own
            tl.store(target, tl.sum(query[:, None] * state, 0), is_value)
        if step + 1 == settle:
            tl.store(settled + cells, state, inside)

    # The row's programs share out the columns of the inputs that are kept.
    kept, share = tl.load(row + 3).to(FLOATS) + layer * SPEC.width, head * tl.num_programs(2) + tl.program_id(2)
    for first in range(share * KEYS, SPEC.width, SPEC.value_heads * tl.num_programs(2) * KEYS):
        columns = first + keys
        for index in range(settle, known + count):
            inputs = tl.load(_input(index, past, new, known, layers, SPEC.width) + columns, columns < SPEC.width)
            tl.store(kept + (index - settle) * layers * SPEC.width + columns, inputs, columns < SPEC.width)
