/* x @ weight^T on packed weights.
 *
 * A lane holds one output and sums its products in input order, in fp32. The shape of a tile only
 * decides which outputs are computed together, so it cannot change any of them. Weights are read
 * from memory once per pass: a few rows cost little more than one.
 *
 * Against 8-bit weights a row of x is rounded to 16 bits and summed in integers, two inputs a step.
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

/* Into the second-level cache, which can have more reads in flight than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define PREFETCH_BYTES 2048

/* Keeps the compiler from widening later weights early, which would spill the sums to the stack. */
#define FENCE __asm__ volatile("" ::: "memory")

/* One of the two bf16 values in each word. */
INLINE vec widen(uvec both, int half) { return (vec)(half ? both & 0xffff0000 : both << 16); }

typedef struct {
    const Linear *job;
    float *tiles; /* x, tile by tile: [depth, rows of the tile], or [depth / 2, rows, 2] of int16 */
    float *steps; /* what 1 stands for in each row of int16 */
    int64_t tile_count;
    int64_t depth; /* inputs, padded as the weights are */
} LinearPass;

INLINE void multiply(const int format, const int rows, const float *x, const char *weight, int64_t depth,
                     float sums[][GROUP]) {
    const int vectors = TILE_VECTORS(rows), steps = format == INT8 ? 1 : 2;
    const int64_t pair_bytes = 2 * PANEL * format_bytes(format), panel_bytes = depth / 2 * pair_bytes;
    const int64_t sweep_bytes = vectors * LANES / PANEL * panel_bytes;
    for (int first = 0; first < GROUP; first += vectors * LANES, weight += sweep_bytes) {
        vec sum[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
        const float *inputs = x;
        for (int64_t at = 0; at < panel_bytes; at += pair_bytes) {
            /* Near the end of these panels, fetch the start of the next sweep's. */
            int64_t ahead = at + PREFETCH_BYTES;
            if (ahead >= panel_bytes) ahead += sweep_bytes - panel_bytes;
            UNROLL for (int panel = 0; panel < vectors * LANES / PANEL; panel++)
                for (int line = 0; line < pair_bytes; line += 64)
                    PREFETCH(weight + panel * panel_bytes + ahead + line);
            UNROLL for (int half = 0; half < steps; half++, inputs += rows) {
                vec w[4]; /* these and the sums hold the bits of integers if the format is INT8 */
                UNROLL for (int v = 0; v < vectors; v++) {
                    const char *pair = weight + v * LANES / PANEL * panel_bytes + at;
                    int lane = v * LANES % PANEL;
                    if (format == BF16) {
                        w[v] = widen((uvec)load(pair + 4 * lane), half);
                    } else if (format == INT8) {
                        w[v] = (vec)load_int8(pair + 2 * lane);
                    } else {
                        w[v] = load_as(format, pair, half * PANEL + lane);
                    }
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    int32_t word;
                    memcpy(&word, inputs + r, sizeof word);
                    UNROLL for (int v = 0; v < vectors; v++)
                        sum[r][v] = format == INT8 ? (vec)((ivec)sum[r][v] + dot_pairs((svec)(word + (ivec){0}), (svec)w[v]))
                                                   : madd(splat(inputs[r]), w[v], sum[r][v]);
                }
                FENCE;
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) store(&sums[r][first + v * LANES], sum[r][v]);
    }
}

#include "linear_dense.h"

/* A function for each format and row count, so that each gets the registers to itself. */
typedef void Tile(const float *x, const char *weight, int64_t depth, float sums[][GROUP]);

#define EACH_ROW_COUNT(F, format) \
    F(format, 1) F(format, 2) F(format, 3) F(format, 4) F(format, 5) F(format, 6) \
    F(format, 7) F(format, 8) F(format, 9) F(format, 10)
#define EACH_TILE(F) \
    EACH_ROW_COUNT(F, F32) EACH_ROW_COUNT(F, F16) EACH_ROW_COUNT(F, BF16) EACH_ROW_COUNT(F, INT8) EACH_ROW_COUNT(F, DENSE)
#define DEFINE_TILE(format, rows)                                                                                  \
    static void tile_##format##_##rows(const float *x, const char *weight, int64_t depth, float sums[][GROUP]) { \
        if (rows > TILE_ROWS) return;                                                                              \
        if (format == DENSE) multiply_dense(rows, x, weight, depth, sums);                                         \
        else multiply(format, rows, x, weight, depth, sums);                                                       \
    }
#define LIST_TILE(format, rows) [format][rows] = tile_##format##_##rows,

EACH_TILE(DEFINE_TILE)
static Tile *const tiles[][11] = {EACH_TILE(LIST_TILE)};

static int64_t tile_start(const LinearPass *pass, int64_t tile) { return pass->job->rows * tile / pass->tile_count; }

static void transpose_task(const void *argument, int64_t tile, int thread) {
    const LinearPass *pass = argument;
    int64_t first = tile_start(pass, tile), rows = tile_start(pass, tile + 1) - first, inputs = pass->job->inputs;
    const float *from = pass->job->x + first * inputs;
    float *to = pass->tiles + first * pass->depth;
    for (int64_t block = 0; block < inputs; block += 256)
        for (int64_t r = 0; r < rows; r++)
            for (int64_t k = block; k < min64(block + 256, inputs); k++) to[k * rows + r] = from[r * inputs + k];
    memset(to + inputs * rows, 0, (pass->depth - inputs) * rows * sizeof(float));
}

static void quantize_task(const void *argument, int64_t tile, int thread) {
    const LinearPass *pass = argument;
    int64_t first = tile_start(pass, tile), rows = tile_start(pass, tile + 1) - first, inputs = pass->job->inputs;
    for (int64_t r = 0; r < rows; r++) {
        const float *x = pass->job->x + (first + r) * inputs;
        vec total = {0}, top = {0};
        for (int64_t k = 0; k < inputs; k += LANES) {
            vec size = (vec)((uvec)load_some(x + k, inputs - k, 0) & 0x7fffffff);
            total += size;
            top = blend(size > top, size, top);
        }
        /* The finest step at which no input leaves 16 bits and no sum of products leaves 32. */
        float step = lane_sum(total) / 1.6e7f + 1e-30f;
        for (int i = 0; i < LANES; i++) step = top[i] / 32000 > step ? top[i] / 32000 : step;
        pass->steps[first + r] = step;
        float *to = pass->tiles + first * pass->depth + r;
        for (int64_t k = 0; k < inputs; k += LANES) {
            vec rounded = madd(load_some(x + k, inputs - k, 0), splat(1 / step), splat(0x1.8p23f));
            hvec words = __builtin_convertvector((uvec)rounded, hvec);
            for (int i = 0; i < LANES && k + i < inputs; i += 2) memcpy(to + (k + i) / 2 * rows, (char *)&words + 2 * i, 4);
        }
    }
}

static void linear_task(const void *argument, int64_t group, int thread) {
    const LinearPass *pass = argument;
    const Linear *job = pass->job;
    const int64_t column = group * GROUP, width = min64(GROUP, job->outputs - column);
    const char *weight = job->weight + group * (job->format == DENSE ? DENSE_GROUP_BYTES(pass->depth) : GROUP * pass->depth * format_bytes(job->format));
    for (int64_t tile = 0; tile < pass->tile_count; tile++) {
        int64_t first = tile_start(pass, tile), rows = tile_start(pass, tile + 1) - first;
        const float *x = pass->tiles + first * pass->depth;
        float sums[TILE_ROWS][GROUP];
        tiles[job->format][rows](x, weight, pass->depth, sums);
        for (int64_t r = 0; r < rows; r++) {
            int64_t at = (first + r) * job->outputs + column;
            for (int64_t i = 0; i < width; i += LANES) {
                vec y = load(&sums[r][i]);
                if (job->format == INT8)
                    y = __builtin_convertvector((ivec)y, vec) * pass->steps[first + r] *
                        load_some(job->scale + column + i, width - i, 0);
                if (job->bias) y += load_some(job->bias + column + i, width - i, 0);
                if (job->residual) y += load_some(job->residual + at + i, width - i, 0);
                store_some(job->out + at + i, width - i, y);
            }
        }
    }
}

static bool linear(Pool *pool, const Linear *job) {
    LinearPass pass = {job, NULL, NULL, ceil_div(job->rows, TILE_ROWS), round_up(job->inputs, job->format == DENSE ? DENSE_INPUTS : 2)};
    pass.tiles = pool_scratch(pool, job->rows * (pass.depth + 1) * sizeof(float));
    if (!pass.tiles) return false;
    pass.steps = pass.tiles + job->rows * pass.depth;
    pool_run(pool, job->format == INT8 ? quantize_task : transpose_task, &pass, pass.tile_count);
    pool_run(pool, linear_task, &pass, ceil_div(job->outputs, GROUP));
    return true;
}
