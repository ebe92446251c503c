/* The GEMM micro-kernels for quantised weights, in the layouts of runtime/weights/layouts.py.
 *
 * As in ggml, activations are quantised to int8 with a scale `d` for every BLOCK, and `qs` are quantised values. A lane
 * holds one output. A sub-block (the 16 or 32 weights with one scale) is summed exactly, in integers, and sub-blocks
 * are added in fp32 in input order. So the bits depend on no other row, and are the same at every level that has FMA.
 */

#include "dot.h"

/* A tile keeps rows x vectors integer sums in registers. With few rows it reads more panels at once, for bandwidth. */
#define VECTORS(rows) (LANES == 4 || (rows) <= (LANES == 16 ? 6 : 2) ? 4 : 2)
#define QUANT_TILE_ROWS (LANES == 16 ? 12 : LANES == 8 ? 6 : DOT_PRODUCTS ? 5 : 2)
#define PREFILL_TILE_ROWS 8 /* a taller tile saves a short pass one unpacking of the weights, but slows a long one */

/* The kinds of micro-kernel, by how they unpack the weights. */
enum { BITS_4, BITS_5, BITS_6, FP4, BITS_8, BITS_8_WIDE, TABLE_4, KINDS };

INLINE int kind_of(const Layout *layout) {
    if (layout->table) return layout->fp4 ? FP4 : TABLE_4;
    return layout->bits == 8 ? (layout->wide ? BITS_8_WIDE : BITS_8) : BITS_4 + (layout->bits - 4);
}

/* Return what the kernel subtracts from each quantised weight. It keeps a sub-block's INT16_SUMS within 16 bits. */
INLINE int zero_point_of(int kind, const Layout *layout) {
    if (kind == BITS_5 || kind == FP4) return 16;
    return kind == BITS_4 ? layout->centre : kind == BITS_6 ? 32 : Q8_ZERO_POINT;
}

/* Return the table that turns a code into its quantised weight, once for every 16 bytes of a vector. */
INLINE uvec table_of(int kind, const Layout *layout) {
    uvec table = {0};
    for (int i = 0; (kind == TABLE_4 || kind == FP4) && i < 4 * LANES; i++)
        ((uint8_t *)&table)[i] = layout->table[i % 16] + zero_point_of(kind, layout);
    return table;
}

/* Load LANES of MXFP4's steps, where the byte e stands for 2^(e - 128). */
INLINE vec load_fp4_steps(const char *bytes) {
    typedef uint8_t exponents __attribute__((vector_size(LANES)));
    exponents e;
    memcpy(&e, bytes, LANES);
    return (vec)(__builtin_convertvector(e, uvec) << 23) * 0.5f;
}

/* Quantise x[inputs] to blocks of int8, which are written `stride` blocks apart. */
static void quantize_row_q8(const Layout *layout, const float *x, int64_t inputs, BlockQ8 *to, int64_t stride) {
    const int kind = kind_of(layout), centre = zero_point_of(kind, layout);
    for (int64_t first = 0; first < inputs; first += BLOCK, to += stride) { /* each block */
        float padded[BLOCK];
        const float *from = x + first;
        if (inputs - first < BLOCK)
            from = memcpy(memset(padded, 0, sizeof padded), from, (inputs - first) * sizeof(float));
        int32_t amax = 0, qs[BLOCK];
        for (int i = 0; i < BLOCK; i++) { /* max |x|, compared as integers so that NaN wins and reaches d */
            int32_t magnitude = fp32_to_bits(from[i]) & 0x7fffffff;
            amax = magnitude > amax ? magnitude : amax;
        }
        const float d = fp32_from_bits(amax) / 127, id = d > 1e-30f ? 1 / d : 0;
        for (int i = 0; i < BLOCK; i++) qs[i] = nearest_int(from[i] * id);
        for (int i = 0; i < BLOCK; i++) to->qs[i] = qs[i];
        to->d = d;
        typedef int32_t quad __attribute__((vector_size(16)));
        quad quads[8];
        memcpy(quads, qs, sizeof quads);
        quad halves[2] = {quads[0] + quads[1] + quads[2] + quads[3], quads[4] + quads[5] + quads[6] + quads[7]};
        if (layout->group == BLOCK) halves[0] += halves[1];
        for (int g = 0; g < 2; g++) { /* the sums of qs that each sub-block needs */
            const uint32_t low = halves[g][0] + halves[g][1], high = halves[g][2] + halves[g][3];
            to->sums[g] = d * (int32_t)(low + high);
            to->biases[g] = INT16_SUMS ? (low * -centre & 0xffff) | high * -centre << 16 : (low + high) * -centre;
        }
    }
}

/* Return the weights of inputs [4 * quad, 4 * quad + 4) of a block, a byte each, with one output in each lane. */
INLINE uvec unpack(const int kind, const char *words, const int quad, uvec table) {
#define WORD(index) (uvec) load(words + 4 * PANEL * (index))
#define TO_BIT_4(word, bit) ((bit) < 4 ? (word) << (4 - (bit)) % 8 : (word) >> ((bit) - 4) % 8)
    if (kind == BITS_8 || kind == BITS_8_WIDE) return to_dot_operand(WORD(quad));
    uvec qs = WORD(quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f;
    if (kind == BITS_5) qs |= TO_BIT_4(WORD(4), quad) & 0x10101010;
    if (kind == BITS_6) qs |= TO_BIT_4(WORD(4 + quad / 4), quad % 4 * 2) & 0x30303030;
    return kind == TABLE_4 || kind == FP4 ? look_up(table, qs) : qs;
}

/* Compute sums[rows, vectors * LANES] for the outputs from `first` on. `kind` and `rows` are compile-time constants. */
INLINE void gemm_quant_impl(const int kind, const int rows, const GemmArgs *args, int64_t first) {
    const Layout layout = *args->layout;
    const int vectors = VECTORS(rows), panels = vectors * LANES / PANEL;
    const int words = kind == TABLE_4 || kind == FP4 ? 4 : kind >= BITS_8 ? 8 : 4 + kind;
    const int centre = zero_point_of(kind, &layout);
    const int sub_blocks = kind == BITS_6 || kind == BITS_8_WIDE ? 2 : 1, quads = 8 / sub_blocks;
    const bool is_8_bit = kind >= BITS_8;
    const bool nested = kind == BITS_6 || (kind != BITS_8 && kind != BITS_8_WIDE && kind != FP4 && layout.nested);
    /* An offset multiplies the activations' sum. It is the minimum, plus d * (our zero point - the layout's). */
    const bool minimums = !is_8_bit && kind != FP4 && layout.minimums;
    const float zero_point_shift = centre - layout.centre;
    const uvec table = table_of(kind, &layout);

#define AT(v, size) ((v) * LANES / PANEL * panel_bytes + (v) * LANES % PANEL * (size))
    vec sums[QUANT_TILE_ROWS][4];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    const BlockQ8 *x = args->x, *end = x + args->blocks * rows;
    const int64_t panel_bytes = args->panel_bytes;
    const char *weight = args->weight + first / PANEL * panel_bytes;
    /* A single tile prefetches just ahead of itself. Several tiles each prefetch a part of the next group. */
    const bool single_tile = args->tiles == 1;
    const int lines = words + 1 + (kind == BITS_8_WIDE); /* cache lines in a block of one panel, with its scales */
    const int64_t prefetch_bytes = panel_bytes / args->tiles, ahead_step = prefetch_bytes / args->blocks;
    int64_t ahead = single_tile ? PREFETCH_BYTES : GROUP / PANEL * panel_bytes + args->tile * prefetch_bytes;
    /* Each super-block, or block if there are none. */
    for (const char *chunk = weight; x < end; chunk += layout.chunk_bytes) {
        const char *qs = chunk + layout.codes_at, *scales = chunk + layout.scales_at;
        /* Each block. */
        for (int block = nested ? 8 : 1; block--; x += rows, qs += words * 4 * PANEL, ahead += ahead_step) {
            const char *next = weight + ahead + (single_tile && ahead >= panel_bytes ? (panels - 1) * panel_bytes : 0);
            for (int64_t at = 0; !single_tile && at < ahead_step; at += 64)
                UNROLL for (int p = 0; p < panels; p++) PREFETCH(next + p * panel_bytes + at);
            UNROLL for (int g = 0; g < sub_blocks; g++, scales += PANEL) { /* each sub-block */
                uvec dots[QUANT_TILE_ROWS][4];
                /* dots += weights . activations, 4 inputs at a time */
                UNROLL for (int q = g * quads; q < (g + 1) * quads; q++) {
                    uvec w[4];
                    if (single_tile) { /* spread the prefetches out: in one burst they would delay the loads */
                        UNROLL for (int line = lines * q / 8; line < lines * (q + 1) / 8; line++)
                            UNROLL for (int p = 0; p < panels; p++) PREFETCH(next + p * panel_bytes + 64 * line);
                    }
                    UNROLL for (int v = 0; v < vectors; v++) w[v] = unpack(kind, qs + AT(v, 4), q, table);
                    UNROLL for (int r = 0; r < rows; r++) {
                        const uvec inputs = broadcast(x[r].qs + 4 * q);
                        const uvec bias = !is_8_bit || Q8_ZERO_POINT ? broadcast(&x[r].biases[g]) : (uvec){0};
                        UNROLL for (int v = 0; v < vectors; v++) {
                            const uvec before = q % quads ? dots[r][v] : bias;
                            uvec after = is_8_bit ? dot_8_bit(before, w[v], inputs) : dot_low_bit(before, w[v], inputs);
                            KEEP_ORDER(after);
                            dots[r][v] = after;
                        }
                    }
                }
                UNROLL for (int v = 0; v < vectors; v++) { /* sums += dots * d * x.d + offset * x.sums */
                    vec d;
                    if (kind == FP4) d = load_fp4_steps(chunk + AT(v, 1));
                    else d = kind == BITS_8_WIDE ? load(chunk + 4 * PANEL * g + AT(v, 4)) : load_f16(chunk + AT(v, 2));
                    if (nested) d *= load_int8(scales + AT(v, 1));
                    vec offset = minimums ? load_f16(chunk + layout.minimums_at + AT(v, 2)) : splat(0);
                    if (minimums && nested) offset *= load_int8(scales + (8 * sub_blocks * PANEL) + AT(v, 1));
                    if (minimums && kind != BITS_4) offset = madd(d, splat(zero_point_shift), offset);
                    UNROLL for (int r = 0; r < rows; r++) {
                        const ivec total = (ivec)(is_8_bit ? dots[r][v] : dot_total(dots[r][v]));
                        const vec dot = __builtin_convertvector(total, vec);
                        sums[r][v] = madd(dot, d * x[r].d, sums[r][v]);
                        if (minimums) sums[r][v] = madd(offset, splat(x[r].sums[g]), sums[r][v]);
                    }
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) store(args->sums + r * GROUP + first + v * LANES, sums[r][v]);
}

#if LANES == 8 && INT16_SUMS
#include "gemm_avx2.h"
#define HAS_TALL_TILES(kind) ((kind) <= FP4)
#else
#define HAS_TALL_TILES(kind) false
#define gemm_avx2(args, rows) (void)0
#endif

/* Define a function for each kind and row count, so that each gets the registers to itself. */
#define EACH_GEMM_OF(F, kind) \
    F(kind, 1) F(kind, 2) F(kind, 3) F(kind, 4) F(kind, 5) F(kind, 6) \
    F(kind, 7) F(kind, 8) F(kind, 9) F(kind, 10) F(kind, 11) F(kind, 12)
#define EACH_GEMM(F) \
    EACH_GEMM_OF(F, BITS_4) EACH_GEMM_OF(F, BITS_5) EACH_GEMM_OF(F, BITS_6) EACH_GEMM_OF(F, FP4) \
    EACH_GEMM_OF(F, BITS_8) EACH_GEMM_OF(F, BITS_8_WIDE) EACH_GEMM_OF(F, TABLE_4)
#define DEFINE_GEMM(kind, rows)                                                                              \
    static void gemm_##kind##_##rows(const GemmArgs *args) {                                                 \
        if (rows > (HAS_TALL_TILES(kind) ? 1 : QUANT_TILE_ROWS)) return;                                     \
        _Pragma("GCC unroll 1")                                                                              \
        for (int64_t at = 0; at < GROUP; at += VECTORS(rows) * LANES) gemm_quant_impl(kind, rows, args, at); \
    }
#define LIST_GEMM(kind, rows) [kind][rows] = gemm_##kind##_##rows,

EACH_GEMM(DEFINE_GEMM)

/* Dispatch to the micro-kernel for this layout and row count. */
static void gemm_quant(const GemmArgs *args, int64_t rows) {
    static void (*const kernels[KINDS][13])(const GemmArgs *) = {EACH_GEMM(LIST_GEMM)};
    const int kind = kind_of(args->layout);
    if (HAS_TALL_TILES(kind) && rows > 1) gemm_avx2(args, rows);
    else kernels[kind][rows](args);
}

static int64_t quant_tile_rows(const Layout *layout, int64_t rows) {
    if (HAS_TALL_TILES(kind_of(layout))) return MAX_TILE_ROWS;
    return rows <= 2 * QUANT_TILE_ROWS ? QUANT_TILE_ROWS : min64(QUANT_TILE_ROWS, PREFILL_TILE_ROWS);
}
