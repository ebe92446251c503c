/* Tiles of x @ weight^T on quantised weights, in the layouts of runtime/weights/layouts.py.
 *
 * Each row of x is rounded to bytes, with a step of its own for every BLOCK inputs. A lane holds one output. The
 * products of a group are summed in integers, which is exact, and the groups in fp32, in input order. So the bits
 * depend on no other row, and are the same at every level that has a fused multiply-add.
 */

#include "dot.h"

/* A tile keeps rows x vectors integer sums in registers. Few rows read more panels at once, which memory likes. */
#define VECTORS(rows) (LANES == 4 || (rows) <= (LANES == 16 ? 6 : 2) ? 4 : 2)
#define INTEGER_ROWS (LANES == 16 ? 12 : LANES == 8 ? 6 : DOT_PRODUCTS ? 5 : 2)

/* The kernels, by how codes are unpacked. */
enum { BITS_4, BITS_5, BITS_6, BITS_8, BITS_8_WIDE, TABLE_4, KINDS };

INLINE int kind_of(const Layout *layout) {
    if (layout->table) return TABLE_4;
    return layout->bits == 8 ? (layout->wide ? BITS_8_WIDE : BITS_8) : BITS_4 + (layout->bits - 4);
}

/* What a kernel takes off each code. It keeps a group's paired sums within 16 bits. */
INLINE int centre_of(int kind, const Layout *layout) {
    return kind == BITS_4 ? layout->centre : kind == BITS_5 ? 16 : kind == BITS_6 ? 32 : BYTE_CENTRE;
}

static void round_inputs(const Layout *layout, const float *x, int64_t inputs, InputBlock *to, int64_t stride) {
    const int kind = kind_of(layout), centre = centre_of(kind, layout);
    for (int64_t first = 0; first < inputs; first += BLOCK, to += stride) {
        float padded[BLOCK];
        const float *from = x + first;
        if (inputs - first < BLOCK) from = memcpy(memset(padded, 0, sizeof padded), from, (inputs - first) * sizeof(float));
        int32_t top = 0, codes[BLOCK];
        for (int i = 0; i < BLOCK; i++) { /* as integers, so that NaN counts as the largest and reaches the step */
            int32_t size = bits_of(from[i]) & 0x7fffffff;
            top = size > top ? size : top;
        }
        const float step = float_of(top) / 127, inverse = step > 1e-30f ? 1 / step : 0;
        for (int i = 0; i < BLOCK; i++) codes[i] = nearest(from[i] * inverse);
        for (int i = 0; i < BLOCK; i++) to->codes[i] = codes[i];
        to->step = step;
        typedef int32_t quad __attribute__((vector_size(16)));
        quad quads[8];
        memcpy(quads, codes, sizeof quads);
        quad halves[2] = {quads[0] + quads[1] + quads[2] + quads[3], quads[4] + quads[5] + quads[6] + quads[7]};
        if (layout->group == BLOCK) halves[0] += halves[1];
        for (int g = 0; g < 2; g++) {
            const uint32_t low = halves[g][0] + halves[g][1], high = halves[g][2] + halves[g][3];
            to->sums[g] = step * (int32_t)(low + high);
            to->biases[g] = PAIRED ? (low * -centre & 0xffff) | high * -centre << 16 : (low + high) * -centre;
        }
    }
}

INLINE uvec unpack(const int kind, const char *words, const int quad, uvec table) {
#define WORD(index) (uvec) load(words + 4 * PANEL * (index))
#define TO_BIT_4(word, bit) ((bit) < 4 ? (word) << (4 - (bit)) % 8 : (word) >> ((bit) - 4) % 8)
    if (kind == BITS_8 || kind == BITS_8_WIDE) return signed_codes(WORD(quad));
    uvec codes = WORD(quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f;
    if (kind == BITS_5) codes |= TO_BIT_4(WORD(4), quad) & 0x10101010;
    if (kind == BITS_6) codes |= TO_BIT_4(WORD(4 + quad / 4), quad % 4 * 2) & 0x30303030;
    return kind == TABLE_4 ? look_up(table, codes) : codes;
}

/* The outputs from `first` on that one tile's registers hold. */
INLINE void sweep_as(const int kind, const int rows, const Sweep *sweep, int64_t first) {
    const Layout layout = *sweep->layout;
    const int vectors = VECTORS(rows), panels = vectors * LANES / PANEL;
    const int words = kind == TABLE_4 ? 4 : kind >= BITS_8 ? 8 : 4 + kind, centre = centre_of(kind, &layout);
    const int groups = kind == BITS_6 || kind == BITS_8_WIDE ? 2 : 1, quads = 8 / groups;
    const bool bytes = kind >= BITS_8, nested = kind == BITS_6 || (kind != BITS_8 && kind != BITS_8_WIDE && layout.nested);
    /* An offset goes with the sum of the inputs: the minimum, and what the kernel's centre leaves of the layout's. */
    const bool minimums = !bytes && layout.minimums;
    const float recentred = centre - layout.centre;
    uvec table = {0};
    if (kind == TABLE_4)
        for (int i = 0; i < 4 * LANES; i++) ((uint8_t *)&table)[i] = layout.table[i % 16] + BYTE_CENTRE;

#define AT(v, size) ((v) * LANES / PANEL * panel_bytes + (v) * LANES % PANEL * (size))
    vec sums[INTEGER_ROWS][4];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    const InputBlock *x = sweep->x, *end = x + sweep->blocks * rows;
    const int64_t panel_bytes = sweep->panel_bytes;
    const char *weight = sweep->weight + first / PANEL * panel_bytes;
    /* A lone tile fetches just ahead of itself. Several take long enough to share out the whole next group. */
    const bool lone = sweep->tiles == 1;
    const int lines = words + 1 + (kind == BITS_8_WIDE); /* that cover a block of one panel, with its scales */
    const int64_t share = panel_bytes / sweep->tiles, ahead_step = share / sweep->blocks;
    int64_t ahead = lone ? PREFETCH_BYTES : GROUP / PANEL * panel_bytes + sweep->tile * share;
    for (const char *chunk = weight; x < end; chunk += layout.chunk_bytes) {
        const char *codes = chunk + layout.codes_at, *scales = chunk + layout.scales_at;
        for (int block = nested ? 8 : 1; block--; x += rows, codes += words * 4 * PANEL, ahead += ahead_step) {
            const char *next = weight + ahead + (lone && ahead >= panel_bytes ? (panels - 1) * panel_bytes : 0);
            for (int64_t at = 0; !lone && at < ahead_step; at += 64)
                UNROLL for (int p = 0; p < panels; p++) PREFETCH(next + p * panel_bytes + at);
            UNROLL for (int g = 0; g < groups; g++, scales += PANEL) {
                uvec dots[INTEGER_ROWS][4];
                UNROLL for (int q = g * quads; q < (g + 1) * quads; q++) {
                    uvec w[4];
                    if (lone) { /* a few lines with each quad: in one burst they would hold up the loads */
                        UNROLL for (int line = lines * q / 8; line < lines * (q + 1) / 8; line++)
                            UNROLL for (int p = 0; p < panels; p++) PREFETCH(next + p * panel_bytes + 64 * line);
                    }
                    UNROLL for (int v = 0; v < vectors; v++) w[v] = unpack(kind, codes + AT(v, 4), q, table);
                    UNROLL for (int r = 0; r < rows; r++) {
                        const uvec inputs = broadcast(x[r].codes + 4 * q);
                        const uvec bias = !bytes || BYTE_CENTRE ? broadcast(&x[r].biases[g]) : (uvec){0};
                        UNROLL for (int v = 0; v < vectors; v++) {
                            const uvec before = q % quads ? dots[r][v] : bias;
                            uvec after = bytes ? dot_bytes(before, w[v], inputs) : dot_small(before, w[v], inputs);
                            PIN(after);
                            dots[r][v] = after;
                        }
                    }
                }
                UNROLL for (int v = 0; v < vectors; v++) {
                    vec step = kind == BITS_8_WIDE ? load(chunk + 4 * PANEL * g + AT(v, 4)) : load_f16(chunk + AT(v, 2));
                    if (nested) step *= load_int8(scales + AT(v, 1));
                    vec offset = minimums ? load_f16(chunk + layout.minimums_at + AT(v, 2)) : splat(0);
                    if (minimums && nested) offset *= load_int8(scales + (8 * groups * PANEL) + AT(v, 1));
                    if (minimums && kind != BITS_4) offset = madd(step, splat(recentred), offset);
                    UNROLL for (int r = 0; r < rows; r++) {
                        const vec dot = __builtin_convertvector((ivec)(bytes ? dots[r][v] : dot_total(dots[r][v])), vec);
                        sums[r][v] = madd(dot, step * x[r].step, sums[r][v]);
                        if (minimums) sums[r][v] = madd(offset, splat(x[r].sums[g]), sums[r][v]);
                    }
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) store(sweep->sums + r * GROUP + first + v * LANES, sums[r][v]);
}

/* A function for each kind and row count, so that each gets the registers to itself. */
#define EACH_SWEEP_OF(F, kind) \
    F(kind, 1) F(kind, 2) F(kind, 3) F(kind, 4) F(kind, 5) F(kind, 6) \
    F(kind, 7) F(kind, 8) F(kind, 9) F(kind, 10) F(kind, 11) F(kind, 12)
#define EACH_SWEEP(F) \
    EACH_SWEEP_OF(F, BITS_4) EACH_SWEEP_OF(F, BITS_5) EACH_SWEEP_OF(F, BITS_6) \
    EACH_SWEEP_OF(F, BITS_8) EACH_SWEEP_OF(F, BITS_8_WIDE) EACH_SWEEP_OF(F, TABLE_4)
#define DEFINE_SWEEP(kind, rows)                                                                            \
    static void sweep_##kind##_##rows(const Sweep *sweep) {                                                 \
        if (rows > INTEGER_ROWS) return;                                                                    \
        _Pragma("GCC unroll 1")                                                                             \
        for (int64_t at = 0; at < GROUP; at += VECTORS(rows) * LANES) sweep_as(kind, rows, sweep, at);      \
    }
#define LIST_SWEEP(kind, rows) [kind][rows] = sweep_##kind##_##rows,

EACH_SWEEP(DEFINE_SWEEP)

static void sweep(const Sweep *sweep, int64_t rows) {
    static void (*const sweeps[KINDS][13])(const Sweep *) = {EACH_SWEEP(LIST_SWEEP)};
    sweeps[kind_of(sweep->layout)][rows](sweep);
}
