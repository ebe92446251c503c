/* x @ weight^T on packed weights, for one matrix (ggml's mul_mat) or for routed experts (mul_mat_id).
 *
 * Rows are sorted by expert and cut into tiles. A task multiplies all of an expert's tiles by one group of its
 * outputs, so weights are read from memory once per pass: a few rows cost little more than one.
 */

#include "gemm_float.h"

#define INPUTS_PER_TASK 2048 /* inputs of a tile that one task packs */

typedef struct {
    int64_t first, rows; /* its rows are order[first, first + rows) */
} Tile;

typedef struct {
    const char *weight;
    const Tile *tiles;
    int64_t tile_count;
} ExpertTiles;

typedef struct {
    const Linear *job;
    const QuantKernels *quant; /* NULL for floats */
    int64_t padded_k;                  /* inputs, padded as the weights are */
    int64_t row_bytes, tasks_per_tile, groups;
    char *x; /* tile by tile: [padded_k, rows] of floats, or [padded_k / BLOCK, rows] of BlockQ8 */
    int64_t *order; /* the rows, sorted by expert */
    Tile *tiles;
    ExpertTiles *experts;
} LinearContext;

/* Transpose INPUTS_PER_TASK inputs of one tile's rows into ctx->x, and quantise them if the weights are quantised. */
static void pack_inputs_task(const void *arg, int64_t index, int thread) {
    const LinearContext *ctx = arg;
    const Weight *weight = ctx->job->weight;
    const Tile tile = ctx->tiles[index / ctx->tasks_per_tile];
    const int64_t start = index % ctx->tasks_per_tile * INPUTS_PER_TASK;
    const int64_t end = min64(start + INPUTS_PER_TASK, weight->inputs);
    char *to = ctx->x + tile.first * ctx->row_bytes;
    for (int64_t r = 0; r < tile.rows; r++) {
        const float *from = ctx->job->x + ctx->order[tile.first + r] / ctx->job->rows_per_input * weight->inputs;
        if (ctx->quant) {
            BlockQ8 *blocks = (BlockQ8 *)to + start / BLOCK * tile.rows + r;
            ctx->quant->quantize_row_q8(weight->layout, from + start, end - start, blocks, tile.rows);
        } else {
            for (int64_t k = start; k < min64(start + INPUTS_PER_TASK, ctx->padded_k); k++)
                ((float *)to)[k * tile.rows + r] = k < end ? from[k] : 0;
        }
    }
}

/* out[the tile's rows, column : column + GROUP] = sums + bias + residual */
static void write_tile(const LinearContext *ctx, Tile tile, int64_t column, float sums[][GROUP]) {
    const Linear *job = ctx->job;
    const int64_t width = min64(GROUP, job->weight->outputs - column);
    for (int64_t r = 0; r < tile.rows; r++) {
        const int64_t row = ctx->order[tile.first + r], at = row * job->stride + column;
        const int64_t bias_at = (job->expert_ids ? job->expert_ids[row] * job->stride : 0) + column;
        for (int64_t i = 0; i < width; i += LANES) {
            vec y = load(&sums[r][i]);
            if (job->bias) y += load_partial(job->bias + bias_at + i, width - i, 0);
            if (job->residual) y += load_partial(job->residual + at + i, width - i, 0);
            store_partial(job->out + at + i, width - i, y);
        }
    }
}

/* Multiply each of one expert's tiles by one group of its outputs. */
static void linear_task(const void *arg, int64_t index, int thread) {
    const LinearContext *ctx = arg;
    const Weight *weight = ctx->job->weight;
    const ExpertTiles *expert = &ctx->experts[index / ctx->groups];
    const char *group = expert->weight + index % ctx->groups * weight->group_bytes;
    _Alignas(64) float sums[MAX_TILE_ROWS][GROUP];
    GemmArgs args = {.weight = group, .layout = weight->layout, .blocks = ctx->padded_k / BLOCK, .sums = sums[0],
                   .panel_bytes = weight->group_bytes / (GROUP / PANEL), .tiles = expert->tile_count};
    for (; args.tile < args.tiles; args.tile++) {
        const Tile tile = expert->tiles[args.tile];
        const void *x = args.x = (const BlockQ8 *)(ctx->x + tile.first * ctx->row_bytes);
        if (ctx->quant) ctx->quant->gemm(&args, tile.rows);
        else float_tiles[weight->format][tile.rows](x, group, ctx->padded_k, sums);
        write_tile(ctx, tile, index % ctx->groups * GROUP, sums);
    }
}

/* Return how many tiles `rows` rows are cut into. */
static int64_t count_tiles(const LinearContext *ctx, int64_t rows) {
    return ceil_div(rows, ctx->quant ? ctx->quant->tile_rows(ctx->job->weight->layout, rows) : TILE_ROWS);
}

static bool linear(const Runner *runner, const Linear *job) {
    const Weight *weight = job->weight;
    LinearContext ctx = {job, weight->layout ? runner->level.quant : NULL};
    const int float_step = weight->format == BF16_COMPRESSED ? COMPRESSED_INPUTS : 2;
    ctx.padded_k = round_up(weight->inputs, ctx.quant ? BLOCK : float_step);
    ctx.row_bytes = ctx.quant ? ctx.padded_k / BLOCK * sizeof(BlockQ8) : ctx.padded_k * sizeof(float);
    ctx.tasks_per_tile = ceil_div(weight->inputs, INPUTS_PER_TASK);
    ctx.groups = ceil_div(weight->outputs, GROUP);
    const int64_t x_bytes = round_up(job->rows * ctx.row_bytes, 64);
    ctx.x = pool_scratch(runner->pool, x_bytes + job->rows * (sizeof *ctx.order + sizeof(Tile) + sizeof(ExpertTiles)));
    if (!ctx.x) return false;
    ctx.order = (int64_t *)(ctx.x + x_bytes);
    ctx.tiles = (Tile *)(ctx.order + job->rows);
    ctx.experts = (ExpertTiles *)(ctx.tiles + job->rows);

    int64_t sorted = 0, tile_count = 0, expert_count = 0;
    /* Gather each expert's rows, and cut them into even tiles. */
    for (int64_t expert = 0; expert < job->experts; expert++) {
        const int64_t first = sorted;
        for (int64_t row = 0; row < job->rows; row++)
            if (!job->expert_ids || job->expert_ids[row] == expert) ctx.order[sorted++] = row;
        const int64_t rows = sorted - first, tiles = count_tiles(&ctx, rows);
        if (!rows) continue;
        const char *data = weight->data + expert * ctx.groups * weight->group_bytes;
        ctx.experts[expert_count++] = (ExpertTiles){data, ctx.tiles + tile_count, tiles};
        for (int64_t t = 0; t < tiles; t++)
            ctx.tiles[tile_count++] = (Tile){first + rows * t / tiles, rows * (t + 1) / tiles - rows * t / tiles};
    }
    pool_run(runner->pool, pack_inputs_task, &ctx, tile_count * ctx.tasks_per_tile);
    pool_run(runner->pool, linear_task, &ctx, expert_count * ctx.groups);
    return true;
}
