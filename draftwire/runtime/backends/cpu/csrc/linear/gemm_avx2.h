/* The GEMM for weights of up to 6 bits on AVX2, which has no dot-product instruction and only 16 registers.
 *
 * It gives the same bits as gemm_quant_impl. Each block of a panel is unpacked once for all the rows of a tall tile,
 * and the fp32 sums stay in L1. The rows go four at a time, which leaves the compiler nothing to spill.
 */

#define STEP_ROWS 4

/* One block of one panel. A panel is two vectors wide. */
typedef struct {
    uvec qs[8][2];             /* [quad, vector] */
    vec d[2][2], offset[2][2]; /* [sub-block, vector] */
    uvec table;
} UnpackedPanel;

/* sums[rows, PANEL] += x[rows] @ one block. The first rows of a tile unpack it from `packed` as they go. */
INLINE void multiply_block(const int kind, const bool minimums, const int rows, const char *packed, const bool unpacks,
                           UnpackedPanel *panel, const BlockQ8 *x, float *sums) {
#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < 2; v++)
#define IN_ORDER(value) __asm__ volatile("" : "+x"(value))
    const int sub_blocks = kind == BITS_6 ? 2 : 1, quads = 8 / sub_blocks;
    UNROLL for (int g = 0; g < sub_blocks; g++) {
        uvec dots[STEP_ROWS][2];
        EACH_SUM dots[r][v] = kind == BITS_4 && minimums ? (uvec){0} : broadcast(&x[r].biases[g]);
        UNROLL for (int q = g * quads; q < (g + 1) * quads; q++) { /* dots += weights . activations */
            uvec w[2];
            UNROLL for (int v = 0; v < 2; v++) {
                w[v] = unpacks ? unpack(kind, packed + 4 * LANES * v, q, panel->table) : panel->qs[q][v];
                if (unpacks) panel->qs[q][v] = w[v];
            }
            EACH_SUM {
                dots[r][v] = dot_low_bit(dots[r][v], w[v], broadcast(x[r].qs + 4 * q));
                IN_ORDER(dots[r][v]);
            }
        }
        /* Each step is taken for all the sums before the next, so that no instruction waits for the one before it. */
        vec total[STEP_ROWS][2];
        EACH_SUM {
            dots[r][v] = dot_total(dots[r][v]);
            IN_ORDER(dots[r][v]);
        }
        EACH_SUM {
            total[r][v] = __builtin_convertvector((ivec)dots[r][v], vec);
            IN_ORDER(total[r][v]);
        }
        EACH_SUM {
            total[r][v] = madd(total[r][v], panel->d[g][v] * x[r].d, load(sums + r * GROUP + v * LANES));
            IN_ORDER(total[r][v]);
        }
        EACH_SUM {
            if (minimums) total[r][v] = madd(panel->offset[g][v], splat(x[r].sums[g]), total[r][v]);
            store(sums + r * GROUP + v * LANES, total[r][v]);
        }
    }
#undef EACH_SUM
#undef IN_ORDER
}

/* Compute sums[rows, GROUP]. The rows are `first_rows`, and then any number of whole steps. */
INLINE void gemm_avx2_impl(const int kind, const bool minimums, const int first_rows, const GemmArgs *args,
                           int64_t rows) {
    const Layout layout = *args->layout;
    const uvec table = table_of(kind, &layout);
    const int words = kind == FP4 ? 4 : 4 + kind;
    const int sub_blocks = kind == BITS_6 ? 2 : 1, blocks_in_chunk = layout.nested ? 8 : 1;
    const int64_t panel_bytes = args->panel_bytes;
    const float zero_point_shift = zero_point_of(kind, &layout) - layout.centre;
    float *const sums = memset(args->sums, 0, rows * GROUP * sizeof(float));
    const BlockQ8 *x = args->x, *end = x + args->blocks * rows;
    int64_t ahead = PREFETCH_BYTES;
    const int64_t ahead_step = panel_bytes / args->blocks;
    for (const char *chunk = args->weight; x < end; chunk += layout.chunk_bytes)
        for (int block = 0; block < blocks_in_chunk; block++, x += rows, ahead += ahead_step) {
            const char *next = args->weight + ahead + (ahead >= panel_bytes ? (GROUP / PANEL - 1) * panel_bytes : 0);
            _Pragma("GCC unroll 1") for (int p = 0; p < GROUP / PANEL; p++) {
                const char *steps = chunk + p * panel_bytes;
                const char *scales = steps + layout.scales_at + block * sub_blocks * PANEL;
                const char *packed = steps + layout.codes_at + block * words * 4 * PANEL;
                UNROLL for (int line = 0; line <= words; line++) PREFETCH(next + p * panel_bytes + 64 * line);
                UnpackedPanel panel;
                if (kind == FP4) panel.table = table;
                UNROLL for (int g = 0; g < sub_blocks; g++) UNROLL for (int v = 0; v < 2; v++) {
                    const char *scale = scales + g * PANEL + v * LANES;
                    vec d = kind == FP4 ? load_fp4_steps(steps + LANES * v) : load_f16(steps + 2 * LANES * v);
                    vec offset = minimums ? load_f16(steps + layout.minimums_at + 2 * LANES * v) : splat(0);
                    if (layout.nested) d *= load_int8(scale);
                    if (layout.nested && minimums) offset *= load_int8(scale + 8 * sub_blocks * PANEL);
                    if (minimums && kind != BITS_4) offset = madd(d, splat(zero_point_shift), offset);
                    panel.d[g][v] = d, panel.offset[g][v] = offset;
                }
                multiply_block(kind, minimums, first_rows, packed, true, &panel, x, sums + p * PANEL);
                for (int64_t r = first_rows; r < rows; r += STEP_ROWS) {
                    __asm__("" : "+m"(panel)); /* or the compiler would try to keep it in registers */
                    float *step_sums = sums + r * GROUP + p * PANEL;
                    multiply_block(kind, minimums, STEP_ROWS, packed, false, &panel, x + r, step_sums);
                }
            }
        }
}

#define EACH_AVX2_GEMM_OF(F, kind, minimums) \
    F(kind, minimums, 1) F(kind, minimums, 2) F(kind, minimums, 3) F(kind, minimums, 4)
#define EACH_AVX2_GEMM(F) \
    EACH_AVX2_GEMM_OF(F, BITS_4, 0) EACH_AVX2_GEMM_OF(F, BITS_5, 0) EACH_AVX2_GEMM_OF(F, BITS_6, 0) \
    EACH_AVX2_GEMM_OF(F, BITS_4, 1) EACH_AVX2_GEMM_OF(F, BITS_5, 1) EACH_AVX2_GEMM_OF(F, BITS_6, 1) \
    EACH_AVX2_GEMM_OF(F, FP4, 0)
#define DEFINE_AVX2_GEMM(kind, minimums, first_rows)                                              \
    static void gemm_avx2_##kind##_##minimums##_##first_rows(const GemmArgs *args, int64_t rows) { \
        gemm_avx2_impl(kind, minimums, first_rows, args, rows);                                    \
    }
#define LIST_AVX2_GEMM(kind, minimums, first_rows) \
    [kind][minimums][first_rows % STEP_ROWS] = gemm_avx2_##kind##_##minimums##_##first_rows,

EACH_AVX2_GEMM(DEFINE_AVX2_GEMM)

static void gemm_avx2(const GemmArgs *args, int64_t rows) {
    static void (*const kernels[][2][STEP_ROWS])(const GemmArgs *, int64_t) = {EACH_AVX2_GEMM(LIST_AVX2_GEMM)};
    kernels[kind_of(args->layout)][args->layout->minimums][rows % STEP_ROWS](args, rows);
}
