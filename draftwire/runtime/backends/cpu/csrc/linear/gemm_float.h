/* The GEMM micro-kernels for float weights.
 *
 * A lane holds one output and sums its products in input order, in fp32. The shape of a tile only
 * decides which outputs are computed together, so it cannot change any of them.
 */

/* A tile keeps rows x vectors sums in registers. */
#if LANES == 16
#define TILE_ROWS 10
#define TILE_VECTORS(rows) ((rows) <= 6 ? 4 : 2)
#elif LANES == 8
#define TILE_ROWS 6
#define TILE_VECTORS(rows) ((rows) <= 2 ? 4 : 2)
#else
#define TILE_ROWS 6
#define TILE_VECTORS(rows) 4
#endif

/* Keeps the compiler from converting later weights early, which would spill the sums to the stack. */
#define FENCE __asm__ volatile("" ::: "memory")

/* Convert the low (half 0) or high (half 1) bf16 of each 32-bit lane to fp32. */
INLINE vec bf16_to_fp32(uvec pairs, int half) { return (vec)(half ? pairs & 0xffff0000 : pairs << 16); }

/* sums[rows, GROUP] = x[padded_k, rows]^T @ one group of weights. `format` and `rows` are compile-time
 * constants. */
INLINE void gemm_float(const int format, const int rows, const float *x, const char *weight, int64_t padded_k,
                     float sums[][GROUP]) {
    const int vectors = TILE_VECTORS(rows);
    const int64_t pair_bytes = 2 * PANEL * format_bytes(format), panel_bytes = padded_k / 2 * pair_bytes;
    const int64_t step_bytes = vectors * LANES / PANEL * panel_bytes;
    /* The outputs that fit in registers. */
    for (int first = 0; first < GROUP; first += vectors * LANES, weight += step_bytes) {
        vec sum[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
        const float *inputs = x;
        for (int64_t at = 0; at < panel_bytes; at += pair_bytes) { /* each pair of inputs */
            /* Prefetch ahead in these panels, or near their end, the start of the next ones. */
            int64_t ahead = at + PREFETCH_BYTES;
            if (ahead >= panel_bytes) ahead += step_bytes - panel_bytes;
            UNROLL for (int panel = 0; panel < vectors * LANES / PANEL; panel++)
                for (int line = 0; line < pair_bytes; line += 64)
                    PREFETCH(weight + panel * panel_bytes + ahead + line);
            UNROLL for (int half = 0; half < 2; half++, inputs += rows) { /* sum[r] += x[input][r] * weight[input] */
                vec w[4];
                UNROLL for (int v = 0; v < vectors; v++) {
                    const char *pair = weight + v * LANES / PANEL * panel_bytes + at;
                    int lane = v * LANES % PANEL;
                    w[v] = format == BF16 ? bf16_to_fp32((uvec)load(pair + 4 * lane), half)
                                          : load_as(format, pair, half * PANEL + lane);
                }
                UNROLL for (int r = 0; r < rows; r++)
                    UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = madd(splat(inputs[r]), w[v], sum[r][v]);
                FENCE;
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) store(&sums[r][first + v * LANES], sum[r][v]);
    }
}

#include "gemm_compressed.h"

/* Define a function for each format and row count, so that each gets the registers to itself. */
typedef void FloatTile(const float *x, const char *weight, int64_t padded_k, float sums[][GROUP]);

#define EACH_ROW_COUNT(F, format) \
    F(format, 1) F(format, 2) F(format, 3) F(format, 4) F(format, 5) F(format, 6) \
    F(format, 7) F(format, 8) F(format, 9) F(format, 10)
#define EACH_TILE(F) \
    EACH_ROW_COUNT(F, F32) EACH_ROW_COUNT(F, F16) EACH_ROW_COUNT(F, BF16) EACH_ROW_COUNT(F, BF16_COMPRESSED)
#define DEFINE_TILE(format, rows)                                                                                   \
    static void tile_##format##_##rows(const float *x, const char *weight, int64_t padded_k, float sums[][GROUP]) { \
        if (rows > TILE_ROWS) return;                                                                               \
        if (format == BF16_COMPRESSED) gemm_compressed(rows, x, weight, padded_k, sums);                            \
        else gemm_float(format, rows, x, weight, padded_k, sums);                                                   \
    }
#define LIST_TILE(format, rows) [format][rows] = tile_##format##_##rows,

EACH_TILE(DEFINE_TILE)
static FloatTile *const float_tiles[][11] = {EACH_TILE(LIST_TILE)};
