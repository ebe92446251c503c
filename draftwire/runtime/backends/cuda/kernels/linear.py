"""Products with a weight matrix, and reading its rows. Each output is one sum over the inputs, in their order."""

import triton
import triton.language as tl

from draftwire.runtime.weights import layouts

PANEL, BLOCK = tl.constexpr(layouts.PANEL), tl.constexpr(layouts.BLOCK)


def _table_words(values: tuple[int, ...]) -> list[tl.constexpr]:
    """Pack a table of 16 weights, each plus 128, into two words."""
    table = bytes(value + 128 for value in values)
    return [tl.constexpr(int.from_bytes(half, "little", signed=True)) for half in (table[:8], table[8:])]


IQ4_LOW, IQ4_HIGH = _table_words(layouts.IQ4_VALUES)
FP4_LOW, FP4_HIGH = _table_words(layouts.FP4_VALUES)


@triton.jit
def _field(data, rows, at, inputs, entry, live, START: tl.constexpr, TYPE: tl.constexpr, LAYOUT: tl.constexpr):
    """[rows, at]: an entry of the array at byte `START` of the chunk that holds each input `at`.

    Bytes are read in words. After a load of bytes Triton would deal the inputs to the mma instructions of a small
    tile in another order than to those of a large one, and the sums would differ.
    """
    UNIT: tl.constexpr = tl.int32 if TYPE.primitive_bitwidth == 8 else TYPE
    SIZE: tl.constexpr = UNIT.primitive_bitwidth // 8
    EACH: tl.constexpr = UNIT.primitive_bitwidth // TYPE.primitive_bitwidth
    STRIDE: tl.constexpr = LAYOUT.chunk_bytes // SIZE
    down = (rows // PANEL).to(tl.int64) * tl.cdiv(inputs, LAYOUT.span) * STRIDE + rows % PANEL // EACH
    along = at // LAYOUT.span * STRIDE + entry * (PANEL // EACH) + START // SIZE
    found = tl.load(data.to(tl.pointer_type(UNIT)) + down[:, None] + along[None, :], live[:, None] & (at < inputs), 0)
    if EACH > 1:
        found = found << (24 - rows % EACH * 8).to(tl.int32)[:, None] >> 24
    return found


@triton.jit
def _codes(data, rows, first, inputs, live, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Load the quantised codes as [rows, words, the inputs in a word]."""
    EACH: tl.constexpr = 4 if LAYOUT.bits == 8 else 8
    at = first + tl.arange(0, DEPTH // EACH) * EACH
    block, word = at % LAYOUT.span // BLOCK * LAYOUT.bits, tl.arange(0, DEPTH // EACH) % (BLOCK // EACH)
    byte, nibble = tl.arange(0, EACH)[None, None, :] % 4, tl.arange(0, EACH)[None, None, :] // 4
    words = _field(data, rows, at, inputs, block + word, live, LAYOUT.codes_at, tl.int32, LAYOUT)
    codes = words[:, :, None] >> 8 * byte + 4 * nibble & (255 if LAYOUT.bits == 8 else 15)
    if LAYOUT.bits == 5 or LAYOUT.bits == 6:
        MORE: tl.constexpr = LAYOUT.bits - 4
        words = _field(data, rows, at, inputs, block + 4 + word * MORE // 4, live, LAYOUT.codes_at, tl.int32, LAYOUT)
        words >>= (2 * MORE * word % 8)[None, :]
        codes |= (words[:, :, None] >> 8 * byte + MORE * nibble & 2 * MORE - 1) << 4
    if LAYOUT.table:
        table = tl.where(codes < 8, FP4_LOW, FP4_HIGH) if LAYOUT.fp4 else tl.where(codes < 8, IQ4_LOW, IQ4_HIGH)
        codes = (table >> (codes & 7) * 8).to(tl.int32) & 255
    return codes


@triton.jit
def _weights(data, rows, first, outputs, inputs, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Dequantise [rows, DEPTH] from input `first` on, with zeros beyond the matrix. See weights/layouts.py."""
    if LAYOUT is None:
        at = first + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(data + rows[:, None].to(tl.int64) * inputs + at, (rows[:, None] < outputs) & (at < inputs), 0)
    else:
        live = rows < tl.cdiv(outputs, PANEL) * PANEL
        codes = _codes(data, rows, first, inputs, live, LAYOUT, DEPTH)
        # These are the bits of the float 2^23 + code. A conversion would take several times as long.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + (128 if LAYOUT.table else LAYOUT.centre))
        values = tl.reshape(values, (rows.shape[0], DEPTH // LAYOUT.group, LAYOUT.group))
        at = first + tl.arange(0, DEPTH // LAYOUT.group) * LAYOUT.group
        group = at % LAYOUT.span // LAYOUT.group
        if LAYOUT.wide:
            step = _field(data, rows, at, inputs, group, live, 0, tl.float32, LAYOUT)
        elif LAYOUT.fp4:
            exponent = _field(data, rows, at, inputs, 0, live, 0, tl.int8, LAYOUT) & 255
            step = (exponent << 23).to(tl.float32, bitcast=True) * 0.5
        else:
            step = _field(data, rows, at, inputs, 0, live, 0, tl.float16, LAYOUT).to(tl.float32)
        if LAYOUT.nested:
            step *= _field(data, rows, at, inputs, group, live, LAYOUT.scales_at, tl.int8, LAYOUT)
        if LAYOUT.minimums:
            least = _field(data, rows, at, inputs, 0, live, LAYOUT.minimums_at, tl.float16, LAYOUT).to(tl.float32)
            if LAYOUT.nested:
                least *= _field(data, rows, at, inputs, group, live, LAYOUT.minimum_scales_at, tl.int8, LAYOUT)
            values = tl.fma(values, step[:, :, None], least[:, :, None])
        else:
            values *= step[:, :, None]
        weights = tl.reshape(values, (rows.shape[0], DEPTH))
    return weights


@triton.jit(do_not_specialize=["tokens", "has_bias", "has_residual", "room", "sharing"])
def linear(
    x,
    data,
    bias,
    residual,
    out,
    tokens,
    outputs,
    inputs,
    width,
    has_bias,
    has_residual,
    tiles,
    members,
    room,
    sharing,
    expert_stride,
    LAYOUT: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Compute `outputs` columns of `out`, which is `width` wide. With `tiles`, each has its own expert: see `route`."""
    if tiles is None:
        targets = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
        live, sources = targets < tokens, targets
    else:
        tile = tl.load(tiles + tl.program_id(0))
        if tile < 0:
            return
        targets = tl.load(members + tile + tl.arange(0, TOKENS))
        live, sources = targets >= 0, targets // sharing
        data += (tile // room).to(tl.int64) * expert_stride
        bias += tile // room * width
    OPERAND: tl.constexpr = data.dtype.element_ty if LAYOUT is None else tl.bfloat16
    rows = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    x += sources[None, :].to(tl.int64) * inputs
    # The weights are the left operand, since the tensor cores take a narrow one on the right.
    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        at = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        right = tl.load(x + at, live[None, :] & (at < inputs), 0)
        left = _weights(data, rows, step * DEPTH, outputs, inputs, LAYOUT, DEPTH)
        sums = tl.dot(left.to(OPERAND), right.to(OPERAND), sums, input_precision="ieee")
    places, inside = targets[None, :].to(tl.int64) * width + rows[:, None], live[None, :] & (rows[:, None] < outputs)
    if has_bias:
        sums += tl.load(bias + rows, rows < outputs)[:, None]
    if has_residual:
        sums += tl.load(residual + places, inside)
    tl.store(out + places, sums, inside)


@triton.jit
def embed(tokens, data, out, outputs, inputs, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Read the embeddings of tokens. A negative token is minus the address of the feed cell that holds it."""
    token = tl.load(tokens + tl.program_id(0))
    if token < 0:
        token = tl.maximum(tl.load((-token).to(tl.pointer_type(tl.int64))), 0)
    first = tl.program_id(1) * DEPTH
    values = _weights(data, token + tl.arange(0, 1), first, outputs, inputs, LAYOUT, DEPTH)
    at = first + tl.arange(0, DEPTH)[None, :]
    tl.store(out + tl.program_id(0).to(tl.int64) * inputs + at, values, at < inputs)
