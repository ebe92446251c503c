/* From GGUF's blocks, or from floats, into the layouts of runtime/weights/layouts.py; and rows back out of them. */
#include "../kernels.h"

/* One output's part of a chunk. */
typedef struct {
    uint8_t codes[256];
    uint8_t scales[16], minimum_scales[16];
    uint16_t step, minimum;
    float wide_steps[2];
} Column;

/* GGUF stores small integers in planes: the first of each `bits` in `width` bytes, then the second, and so on. */
INLINE void planes(uint8_t *restrict to, const uint8_t *restrict from, int width, int bits, int shift) {
    UNROLL for (int plane = 0; plane < 8 / bits; plane++)
        for (int i = 0; i < width; i++) {
            uint8_t value = (from[i] >> plane * bits & ((1 << bits) - 1)) << shift;
            to[plane * width + i] = shift ? to[plane * width + i] | value : value;
        }
}

INLINE uint16_t half_at(const uint8_t *p) { return p[0] | p[1] << 8; }

INLINE void decode_small(const int format, const uint8_t *block, Column *c) {
    c->step = half_at(block), block += 2;
    if (format == Q4_1 || format == Q5_1) c->minimum = half_at(block), block += 2;
    if (format == Q8_0) {
        for (int i = 0; i < BLOCK; i++) c->codes[i] = block[i] ^ 0x80;
    } else if (format == Q5_0 || format == Q5_1) {
        planes(c->codes, block + 4, 16, 4, 0);
        for (int i = 0; i < 4; i++) planes(c->codes + 8 * i, block + i, 1, 1, 4);
    } else {
        planes(c->codes, block, 16, 4, 0);
    }
}

/* Minimums are subtracted in these formats and added in ours, so their signs turn. */
INLINE void decode_nested(const int format, const uint8_t *block, Column *c) {
    switch (format) {
    case Q2_K:
        for (int i = 0; i < 16; i++) c->scales[i] = block[i] & 15, c->minimum_scales[i] = block[i] >> 4;
        for (int i = 0; i < 2; i++) planes(c->codes + 128 * i, block + 16 + 32 * i, 32, 2, 0);
        c->step = half_at(block + 80), c->minimum = half_at(block + 82) ^ 0x8000;
        break;
    case Q3_K:
        for (int i = 0; i < 2; i++) planes(c->codes + 128 * i, block + 32 + 32 * i, 32, 2, 0);
        planes(c->codes, block, 32, 1, 2);
        for (int i = 0; i < 256; i++) c->codes[i] += 32 - 4;
        planes(c->scales, block + 96, 8, 4, 0);
        planes(c->scales, block + 104, 4, 2, 4);
        for (int i = 0; i < 16; i++) c->scales[i] -= 32;
        c->step = half_at(block + 108);
        break;
    case Q4_K:
    case Q5_K:
        c->step = half_at(block), c->minimum = half_at(block + 2) ^ 0x8000;
        for (int i = 0; i < 4; i++) {
            const uint8_t scale = block[4 + i], minimum = block[8 + i], both = block[12 + i];
            c->scales[i] = scale & 63, c->scales[4 + i] = (both & 15) | scale >> 6 << 4;
            c->minimum_scales[i] = minimum & 63, c->minimum_scales[4 + i] = both >> 4 | minimum >> 6 << 4;
            planes(c->codes + 64 * i, block + (format == Q5_K ? 48 : 16) + 32 * i, 32, 4, 0);
        }
        if (format == Q5_K) planes(c->codes, block + 16, 32, 1, 4);
        break;
    case Q6_K:
        for (int i = 0; i < 2; i++) {
            planes(c->codes + 128 * i, block + 64 * i, 64, 4, 0);
            planes(c->codes + 128 * i, block + 128 + 32 * i, 32, 2, 4);
        }
        memcpy(c->scales, block + 192, 16);
        c->step = half_at(block + 208);
        break;
    case IQ4_XS:
        c->step = half_at(block);
        for (int i = 0; i < 8; i++) {
            c->scales[i] = ((block[4 + i / 2] >> i % 2 * 4 & 15) | (half_at(block + 2) >> 2 * i & 3) << 4) - 32;
            planes(c->codes + BLOCK * i, block + 8 + 16 * i, 16, 4, 0);
        }
    }
}

/* The weight of the largest size gets the last code on its side. Under 8 bits that is the longer, negative side. */
static void round_block(const Layout *layout, const float x[BLOCK], Column *c) {
    int32_t sizes[2] = {0}; /* of the positive and of the negative weights, as integers, so that NaN wins */
    for (int i = 0; i < BLOCK; i++) {
        int32_t positive = bits_of(x[i]), negative = positive ^ INT32_MIN;
        sizes[0] = positive > sizes[0] ? positive : sizes[0];
        sizes[1] = negative > sizes[1] ? negative : sizes[1];
    }
    const float extreme = sizes[0] >= sizes[1] ? float_of(sizes[0]) : -float_of(sizes[1]);
    c->step = to_f16(layout->bits == 8 ? fabsf(extreme) / 127 : extreme / -layout->centre);
    const float step = from_f16(c->step), inverse = step ? 1 / step : 0;
    const int centre = layout->centre, last = 2 * centre - 1;
    for (int i = 0; i < BLOCK; i++) {
        int32_t code = (int16_t)nearest(x[i] * inverse) + centre;
        c->codes[i] = code < 0 ? 0 : code > last ? last : code;
    }
}

/* Finds the step that 16 weights are multiples of. The smallest is a low multiple, so few are tried. */
static bool factor(const float *x, uint8_t *codes, float *step) {
    float least = INFINITY, most = 0;
    for (int i = 0; i < 16; i++) {
        const float size = fabsf(x[i]);
        least = size && size < least ? size : least;
        most = size > most ? size : most;
    }
    if (!most) least = most = 1;
    for (int multiple = 1; multiple * most < 127.5f * least; multiple++) {
        *step = least / multiple;
        int i = 0;
        for (; i < 16; i++) {
            const float ratio = x[i] / *step;
            codes[i] = nearest(ratio) + 128;
            if (!(fabsf(ratio - nearest(ratio)) < 1e-4f)) break;
        }
        if (i == 16) return true;
    }
    return false;
}

INLINE void write_codes(const int bits, const uint8_t *codes, uint32_t *words) {
    uint32_t quads[8], packed[8] = {0};
    memcpy(quads, codes, sizeof quads);
    UNROLL for (int q = 0; q < 8; q++) {
        if (bits == 8) packed[q] = quads[q];
        else packed[q / 2] |= (bits == 4 ? quads[q] : quads[q] & 0x0f0f0f0f) << q % 2 * 4;
        if (bits == 5) packed[4] |= (quads[q] >> 4 & 0x01010101) << q;
        if (bits == 6) packed[4 + q / 4] |= (quads[q] >> 4 & 0x03030303) << q % 4 * 2;
    }
    UNROLL for (int word = 0; word < bits; word++) words[word * PANEL] = packed[word];
}

INLINE void write_column(const Layout layout, const Column *c, char *chunk, int lane) {
    if (layout.wide) ((float *)chunk)[lane] = c->wide_steps[0], ((float *)chunk)[PANEL + lane] = c->wide_steps[1];
    else ((uint16_t *)chunk)[lane] = c->step;
    if (layout.minimums) ((uint16_t *)(chunk + layout.minimums_at))[lane] = c->minimum;
    for (int g = 0; layout.scales_at + g * PANEL < layout.minimum_scales_at; g++) {
        chunk[layout.scales_at + g * PANEL + lane] = c->scales[g];
        if (layout.minimums) chunk[layout.minimum_scales_at + g * PANEL + lane] = c->minimum_scales[g];
    }
    uint32_t *words = (uint32_t *)(chunk + layout.codes_at) + lane;
    for (const uint8_t *codes = c->codes; codes < c->codes + layout.span; codes += BLOCK, words += layout.bits * PANEL) {
        if (layout.bits == 4) write_codes(4, codes, words);
        else if (layout.bits == 5) write_codes(5, codes, words);
        else if (layout.bits == 6) write_codes(6, codes, words);
        else write_codes(8, codes, words);
    }
}

static char *panel_of(const Weight *weight, int64_t output) {
    return weight->data + output / PANEL * (weight->group_bytes / (GROUP / PANEL));
}

/* Where a float weight lies in its panel. */
static int64_t float_index(int64_t format, int64_t input, int lane) {
    return format == BF16 ? (input / 2 * PANEL + lane) * 2 + input % 2 : input * PANEL + lane;
}

static void copy_floats(const Weight *weight, const char *source, char *panel, int lane) {
    const int64_t inputs = weight->inputs, together = weight->format == BF16 ? 2 : 1;
    if (weight->format == F16)
        for (int64_t k = 0; k < inputs; k++) memcpy(panel + 2 * (k * PANEL + lane), source + 2 * k, 2);
    else
        for (int64_t k = 0; k < inputs / together; k++) memcpy(panel + 4 * (k * PANEL + lane), source + 4 * k, 4);
    if (inputs % together) memcpy(panel + 2 * float_index(BF16, inputs - 1, lane), source + 2 * (inputs - 1), 2);
}

/* A panel's rows take turns, so that each chunk is written at once. Meanwhile the next panel's are fetched. */
INLINE void repack_blocks(const int format, const Repack *job, int64_t first, int64_t end) {
    const Layout layout = *job->weight->layout;
    const int64_t row_bytes = job->row_bytes, block_bytes = row_bytes / (job->weight->inputs / layout.span);
    const int64_t first_lane = (job->first + first) % PANEL;
    const uint8_t *rows = (const uint8_t *)job->source + first * row_bytes, *ahead = rows + PANEL * row_bytes;
    char *chunk = panel_of(job->weight, job->first + first);
    Column column = {0};
    for (int64_t at = 0; at < row_bytes; at += block_bytes, chunk += layout.chunk_bytes)
        for (int64_t row = 0; row < end - first; row++, ahead += block_bytes) {
            for (int64_t line = 0; line < block_bytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
            if (format <= Q8_0 || format == IQ4_NL) decode_small(format, rows + row * row_bytes + at, &column);
            else decode_nested(format, rows + row * row_bytes + at, &column);
            write_column(layout, &column, chunk, first_lane + row);
        }
}

static void round_row(const Repack *job, const char *source, char *chunk, int lane) {
    const Layout layout = *job->weight->layout;
    Column column = {0};
    for (int64_t first = 0; first < job->weight->inputs; first += BLOCK, chunk += layout.chunk_bytes) {
        float x[BLOCK] = {0};
        const int64_t count = min64(BLOCK, job->weight->inputs - first);
#define READ_AS(kind) if (job->format == kind) for (int i = 0; i < count; i++) x[i] = float_at(kind, source, first + i);
        READ_AS(F32) READ_AS(F16) READ_AS(BF16)
        if (!layout.wide) round_block(&layout, x, &column);
        for (int g = 0; layout.wide && g < 2; g++)
            if (!factor(x + 16 * g, column.codes + 16 * g, &column.wide_steps[g])) *job->misfits = 1;
        write_column(layout, &column, chunk, lane);
    }
}

/* A task has a panel to itself, so that no two threads write one cache line. */
static void repack_task(const void *argument, int64_t panel, int thread) {
    const Repack *job = argument;
    const int64_t start = panel * PANEL - job->first % PANEL, first = max64(start, 0), end = min64(start + PANEL, job->rows);
#define REPACK_AS(kind) if (kind > DENSE && job->format == kind) return repack_blocks(kind, job, first, end);
    FORMATS(REPACK_AS)
    for (int64_t row = first; row < end; row++) {
        const char *source = job->source + row * job->row_bytes;
        char *to = panel_of(job->weight, job->first + row);
        if (job->weight->layout) round_row(job, source, to, row - start);
        else copy_floats(job->weight, source, to, row - start);
    }
}

bool repack(const Queue *queue, const Repack *job) {
    pool_run(queue->pool, repack_task, job, ceil_div(job->first % PANEL + job->rows, PANEL));
    return true;
}

static float quantised_weight(const Layout *layout, const char *chunk, int input, int lane) {
    const uint8_t *bytes = (const uint8_t *)chunk + layout->codes_at + (input / BLOCK * layout->bits * PANEL + lane) * 4;
    const int q = input % BLOCK / 4, g = input / (int)layout->group * PANEL + lane;
#define BYTE(word) bytes[4 * PANEL * (word) + input % 4]
    int code = layout->bits == 8 ? BYTE(q) : BYTE(q / 2) >> q % 2 * 4 & 15;
    if (layout->bits == 5) code |= (BYTE(4) >> q & 1) << 4;
    if (layout->bits == 6) code |= (BYTE(4 + q / 4) >> q % 4 * 2 & 3) << 4;
    float step = layout->wide ? float_at(F32, chunk, g) : float_at(F16, chunk, lane);
    if (layout->nested) step *= (int8_t)chunk[layout->scales_at + g];
    const float value = step * (layout->table ? layout->table[code] : code - layout->centre);
    if (!layout->minimums) return value;
    const float minimum = float_at(F16, chunk + layout->minimums_at, lane);
    return value + (layout->nested ? minimum * chunk[layout->minimum_scales_at + g] : minimum);
}

static void embed_task(const void *argument, int64_t row, int thread) {
    const Embed *job = argument;
    const Weight *weight = job->weight;
    const Layout *layout = weight->layout;
    const char *panel = panel_of(weight, job->tokens[row]);
    const int lane = job->tokens[row] % PANEL;
    for (int k = 0; k < weight->inputs; k++)
        job->out[row * weight->inputs + k] =
            layout ? quantised_weight(layout, panel + k / (int)layout->span * layout->chunk_bytes, k % (int)layout->span, lane)
                   : float_at(weight->format, panel, float_index(weight->format, k, lane));
}

bool embed(const Queue *queue, const Embed *job) {
    pool_run(queue->pool, embed_task, job, job->rows);
    return true;
}
