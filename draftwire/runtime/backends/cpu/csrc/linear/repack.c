/* Repacks ggml's blocks, or floats, into the layouts of runtime/weights/layouts.py, and reads rows back out of them. */
#include "../kernels.h"

/* One output's block or super-block, unpacked to a byte for each value. The fields are named as in ggml. */
typedef struct {
    uint8_t qs[256];
    uint8_t scales[16], mins[16];
    uint16_t d, dmin;
    float wide_d[2];
} UnpackedBlock;

/* Unpack from[width], where to[plane * width + i] is field `plane` of byte i. A `shift` ORs them in as the high
 * bits. */
INLINE void unpack_bits(uint8_t *restrict to, const uint8_t *restrict from, int width, int bits, int shift) {
    UNROLL for (int plane = 0; plane < 8 / bits; plane++)
        for (int i = 0; i < width; i++) {
            uint8_t value = (from[i] >> plane * bits & ((1 << bits) - 1)) << shift;
            to[plane * width + i] = shift ? to[plane * width + i] | value : value;
        }
}

INLINE uint16_t read_u16(const uint8_t *p) { return p[0] | p[1] << 8; }

/* Unpack a block of 32 weights: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL or MXFP4. */
INLINE void unpack_block(const int format, const uint8_t *block, UnpackedBlock *y) {
    if (format == MXFP4) y->d = *block++;
    else y->d = read_u16(block), block += 2;
    if (format == Q4_1 || format == Q5_1) y->dmin = read_u16(block), block += 2;
    if (format == Q8_0) {
        for (int i = 0; i < BLOCK; i++) y->qs[i] = block[i] ^ 0x80;
    } else if (format == Q5_0 || format == Q5_1) {
        unpack_bits(y->qs, block + 4, 16, 4, 0);
        for (int i = 0; i < 4; i++) unpack_bits(y->qs + 8 * i, block + i, 1, 1, 4);
    } else {
        unpack_bits(y->qs, block, 16, 4, 0);
    }
}

/* Unpack a super-block of 256 weights. ggml subtracts dmin and our layouts add it, so its sign is flipped. */
INLINE void unpack_super_block(const int format, const uint8_t *block, UnpackedBlock *y) {
    switch (format) {
    case Q2_K:
        for (int i = 0; i < 16; i++) y->scales[i] = block[i] & 15, y->mins[i] = block[i] >> 4;
        for (int i = 0; i < 2; i++) unpack_bits(y->qs + 128 * i, block + 16 + 32 * i, 32, 2, 0);
        y->d = read_u16(block + 80), y->dmin = read_u16(block + 82) ^ 0x8000;
        break;
    case Q3_K:
        for (int i = 0; i < 2; i++) unpack_bits(y->qs + 128 * i, block + 32 + 32 * i, 32, 2, 0);
        unpack_bits(y->qs, block, 32, 1, 2);
        for (int i = 0; i < 256; i++) y->qs[i] += 32 - 4;
        unpack_bits(y->scales, block + 96, 8, 4, 0);
        unpack_bits(y->scales, block + 104, 4, 2, 4);
        for (int i = 0; i < 16; i++) y->scales[i] -= 32;
        y->d = read_u16(block + 108);
        break;
    case Q4_K:
    case Q5_K:
        y->d = read_u16(block), y->dmin = read_u16(block + 2) ^ 0x8000;
        for (int i = 0; i < 4; i++) { /* the 6-bit scales and mins (ggml's get_scale_min_k4), and 64 weights */
            const uint8_t scale = block[4 + i], min = block[8 + i], both = block[12 + i];
            y->scales[i] = scale & 63, y->scales[4 + i] = (both & 15) | scale >> 6 << 4;
            y->mins[i] = min & 63, y->mins[4 + i] = both >> 4 | min >> 6 << 4;
            unpack_bits(y->qs + 64 * i, block + (format == Q5_K ? 48 : 16) + 32 * i, 32, 4, 0);
        }
        if (format == Q5_K) unpack_bits(y->qs, block + 16, 32, 1, 4);
        break;
    case Q6_K:
        for (int i = 0; i < 2; i++) {
            unpack_bits(y->qs + 128 * i, block + 64 * i, 64, 4, 0);
            unpack_bits(y->qs + 128 * i, block + 128 + 32 * i, 32, 2, 4);
        }
        memcpy(y->scales, block + 192, 16);
        y->d = read_u16(block + 208);
        break;
    case IQ4_XS:
        y->d = read_u16(block);
        for (int i = 0; i < 8; i++) { /* each sub-block's 6-bit scale and 32 weights */
            y->scales[i] = ((block[4 + i / 2] >> i % 2 * 4 & 15) | (read_u16(block + 2) >> 2 * i & 3) << 4) - 32;
            unpack_bits(y->qs + BLOCK * i, block + 8 + 16 * i, 16, 4, 0);
        }
    }
}

/* Quantise x[BLOCK] as Q8_0, Q5_0 or Q4_0. Below 8 bits, the weight of largest magnitude becomes the most negative
 * value. */
static void quantize_block(const Layout *layout, const float x[BLOCK], UnpackedBlock *y) {
    int32_t amax[2] = {0}; /* the largest positive and negative magnitudes, as integers so that NaN wins */
    for (int i = 0; i < BLOCK; i++) {
        int32_t positive = fp32_to_bits(x[i]), negative = positive ^ INT32_MIN;
        amax[0] = positive > amax[0] ? positive : amax[0];
        amax[1] = negative > amax[1] ? negative : amax[1];
    }
    const float extreme = amax[0] >= amax[1] ? fp32_from_bits(amax[0]) : -fp32_from_bits(amax[1]);
    y->d = fp32_to_fp16(layout->bits == 8 ? fabsf(extreme) / 127 : extreme / -layout->centre);
    const float d = fp16_to_fp32(y->d), id = d ? 1 / d : 0;
    const int centre = layout->centre, last = 2 * centre - 1;
    for (int i = 0; i < BLOCK; i++) {
        int32_t code = (int16_t)nearest_int(x[i] * id) + centre;
        y->qs[i] = code < 0 ? 0 : code > last ? last : code;
    }
}

/* Find d such that x[16] = d * (qs - 128), or return false. It tries the smallest magnitude divided by 1, 2, 3 and so
 * on. */
static bool find_exact_scale(const float *x, uint8_t *qs, float *d) {
    float amin = INFINITY, amax = 0;
    for (int i = 0; i < 16; i++) { /* the smallest non-zero magnitude, and the largest */
        const float magnitude = fabsf(x[i]);
        amin = magnitude && magnitude < amin ? magnitude : amin;
        amax = magnitude > amax ? magnitude : amax;
    }
    if (!amax) amin = amax = 1;
    for (int multiple = 1; multiple * amax < 127.5f * amin; multiple++) {
        *d = amin / multiple;
        int i = 0;
        for (; i < 16; i++) {
            const float ratio = x[i] / *d;
            qs[i] = nearest_int(ratio) + 128;
            if (!(fabsf(ratio - nearest_int(ratio)) < 1e-4f)) break;
        }
        if (i == 16) return true;
    }
    return false;
}

/* Pack qs[BLOCK] into `bits` 32-bit words, which lie PANEL words apart. */
INLINE void pack_qs(const int bits, const uint8_t *qs, uint32_t *words) {
    uint32_t quads[8], packed[8] = {0};
    memcpy(quads, qs, sizeof quads);
    UNROLL for (int q = 0; q < 8; q++) {
        if (bits == 8) packed[q] = quads[q];
        else packed[q / 2] |= (bits == 4 ? quads[q] : quads[q] & 0x0f0f0f0f) << q % 2 * 4;
        if (bits == 5) packed[4] |= (quads[q] >> 4 & 0x01010101) << q;
        if (bits == 6) packed[4 + q / 4] |= (quads[q] >> 4 & 0x03030303) << q % 4 * 2;
    }
    UNROLL for (int word = 0; word < bits; word++) words[word * PANEL] = packed[word];
}

/* Write one output's scales, mins and quantised values into its lane of a panel's chunk. */
INLINE void write_lane(const Layout layout, const UnpackedBlock *y, char *chunk, int lane) {
    if (layout.wide) ((float *)chunk)[lane] = y->wide_d[0], ((float *)chunk)[PANEL + lane] = y->wide_d[1];
    else if (layout.fp4) chunk[lane] = y->d;
    else ((uint16_t *)chunk)[lane] = y->d;
    if (layout.minimums) ((uint16_t *)(chunk + layout.minimums_at))[lane] = y->dmin;
    for (int g = 0; layout.scales_at + g * PANEL < layout.minimum_scales_at; g++) {
        chunk[layout.scales_at + g * PANEL + lane] = y->scales[g];
        if (layout.minimums) chunk[layout.minimum_scales_at + g * PANEL + lane] = y->mins[g];
    }
    uint32_t *words = (uint32_t *)(chunk + layout.codes_at) + lane;
    for (const uint8_t *qs = y->qs; qs < y->qs + layout.span; qs += BLOCK, words += layout.bits * PANEL) {
        if (layout.bits == 4) pack_qs(4, qs, words);
        else if (layout.bits == 5) pack_qs(5, qs, words);
        else if (layout.bits == 6) pack_qs(6, qs, words);
        else pack_qs(8, qs, words);
    }
}

static char *panel_of(const Weight *weight, int64_t output) {
    return weight->data + output / PANEL * (weight->group_bytes / (GROUP / PANEL));
}

/* Return the index of a float weight in its panel. */
static int64_t float_index(int64_t format, int64_t input, int lane) {
    return format == BF16 ? (input / 2 * PANEL + lane) * 2 + input % 2 : input * PANEL + lane;
}

/* Copy one row of floats [inputs] into its lane of a panel. bf16 is copied in pairs. */
static void copy_floats(const Weight *weight, const char *source, char *panel, int lane) {
    const int64_t inputs = weight->inputs, per_word = weight->format == BF16 ? 2 : 1;
    if (weight->format == F16)
        for (int64_t k = 0; k < inputs; k++) memcpy(panel + 2 * (k * PANEL + lane), source + 2 * k, 2);
    else
        for (int64_t k = 0; k < inputs / per_word; k++) memcpy(panel + 4 * (k * PANEL + lane), source + 4 * k, 4);
    if (inputs % per_word) memcpy(panel + 2 * float_index(BF16, inputs - 1, lane), source + 2 * (inputs - 1), 2);
}

/* Repack the quantised rows [first, end) of one panel, chunk by chunk, while prefetching the next panel's rows. */
INLINE void repack_blocks(const int format, const Repack *job, int64_t first, int64_t end) {
    const Layout layout = *job->weight->layout;
    const int64_t row_bytes = job->row_bytes, block_bytes = row_bytes / (job->weight->inputs / layout.span);
    const int64_t first_lane = (job->first + first) % PANEL;
    const uint8_t *rows = (const uint8_t *)job->source + first * row_bytes, *ahead = rows + PANEL * row_bytes;
    char *chunk = panel_of(job->weight, job->first + first);
    UnpackedBlock unpacked = {0};
    for (int64_t at = 0; at < row_bytes; at += block_bytes, chunk += layout.chunk_bytes)
        for (int64_t row = 0; row < end - first; row++, ahead += block_bytes) {
            for (int64_t line = 0; line < block_bytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
            const uint8_t *block = rows + row * row_bytes + at;
            if (format <= Q8_0 || format == IQ4_NL || format == MXFP4) unpack_block(format, block, &unpacked);
            else unpack_super_block(format, block, &unpacked);
            write_lane(layout, &unpacked, chunk, first_lane + row);
        }
}

/* Quantise one row of floats [inputs], block by block, into its lane of a panel. */
static void quantize_row(const Repack *job, const char *source, char *chunk, int lane) {
    const Layout layout = *job->weight->layout;
    UnpackedBlock unpacked = {0};
    for (int64_t first = 0; first < job->weight->inputs; first += BLOCK, chunk += layout.chunk_bytes) {
        float x[BLOCK] = {0};
        const int64_t count = min64(BLOCK, job->weight->inputs - first);
#define READ_AS(kind) if (job->format == kind) for (int i = 0; i < count; i++) x[i] = float_at(kind, source, first + i);
        READ_AS(F32) READ_AS(F16) READ_AS(BF16)
        if (!layout.wide) quantize_block(&layout, x, &unpacked);
        for (int g = 0; layout.wide && g < 2; g++)
            if (!find_exact_scale(x + 16 * g, unpacked.qs + 16 * g, &unpacked.wide_d[g])) *job->inexact_flag = 1;
        write_lane(layout, &unpacked, chunk, lane);
    }
}

/* Repack the rows of one panel. A task has a panel to itself, so that no two threads write one cache line. */
static void repack_task(const void *arg, int64_t panel, int thread) {
    const Repack *job = arg;
    const int64_t start = panel * PANEL - job->first % PANEL;
    const int64_t first = max64(start, 0);
    const int64_t end = min64(start + PANEL, job->rows);
#define REPACK_AS(kind) if (kind > BF16_COMPRESSED && job->format == kind) return repack_blocks(kind, job, first, end);
    FORMATS(REPACK_AS)
    for (int64_t row = first; row < end; row++) {
        const char *source = job->source + row * job->row_bytes;
        char *to = panel_of(job->weight, job->first + row);
        if (job->weight->layout) quantize_row(job, source, to, row - start);
        else copy_floats(job->weight, source, to, row - start);
    }
}

bool repack(const Runner *runner, const Repack *job) {
    pool_run(runner->pool, repack_task, job, ceil_div(job->first % PANEL + job->rows, PANEL));
    return true;
}

/* Return one weight of a chunk as a float. */
static float dequantize_one(const Layout *layout, const char *chunk, int input, int lane) {
    const uint8_t *codes = (const uint8_t *)chunk + layout->codes_at;
    const uint8_t *bytes = codes + (input / BLOCK * layout->bits * PANEL + lane) * 4;
    const int q = input % BLOCK / 4, g = input / (int)layout->group * PANEL + lane;
#define BYTE(word) bytes[4 * PANEL * (word) + input % 4]
    int code = layout->bits == 8 ? BYTE(q) : BYTE(q / 2) >> q % 2 * 4 & 15;
    if (layout->bits == 5) code |= (BYTE(4) >> q & 1) << 4;
    if (layout->bits == 6) code |= (BYTE(4 + q / 4) >> q % 4 * 2 & 3) << 4;
    float d;
    if (layout->fp4) d = ldexpf(1, (uint8_t)chunk[lane] - 128);
    else d = layout->wide ? float_at(F32, chunk, g) : float_at(F16, chunk, lane);
    if (layout->nested) d *= (int8_t)chunk[layout->scales_at + g];
    const float value = d * (layout->table ? layout->table[code] : code - layout->centre);
    if (!layout->minimums) return value;
    const float dmin = float_at(F16, chunk + layout->minimums_at, lane);
    return value + (layout->nested ? dmin * chunk[layout->minimum_scales_at + g] : dmin);
}

/* out[row, inputs] = the dequantised weights of output tokens[row] */
static void embed_task(const void *arg, int64_t row, int thread) {
    const Embed *job = arg;
    const Weight *weight = job->weight;
    const Layout *layout = weight->layout;
    const char *panel = panel_of(weight, job->tokens[row]);
    const int lane = job->tokens[row] % PANEL, span = layout ? layout->span : 1;
    for (int k = 0; k < weight->inputs; k++)
        job->out[row * weight->inputs + k] =
            layout ? dequantize_one(layout, panel + k / span * layout->chunk_bytes, k % span, lane)
                   : float_at(weight->format, panel, float_index(weight->format, k, lane));
}

bool embed(const Runner *runner, const Embed *job) {
    pool_run(runner->pool, embed_task, job, job->rows);
    return true;
}
