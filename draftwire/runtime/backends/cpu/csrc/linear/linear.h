/* x @ weight^T on packed weights, for one matrix or for a stack of experts.
 *
 * Rows are sorted by their matrix and cut into tiles. A task takes all of a matrix's tiles through one group of its
 * outputs, so weights are read from memory once per pass: a few rows cost little more than one.
 */

#include "floats.h"

#define PIECE 2048 /* inputs of a tile that one task prepares */
#define MAX_TILE_ROWS 12
#define USUAL_INTEGER_ROWS 8 /* a taller tile saves a short pass one unpacking of the weights, but slows a long one */

typedef struct {
    int64_t first, rows; /* in the sorted order */
} Tile;

typedef struct {
    const char *weight;
    const Tile *tiles;
    int64_t tile_count;
} Expert;

typedef struct {
    const Linear *job;
    const IntegerKernels *integers; /* NULL for floats */
    int64_t depth;                  /* inputs, padded as the weights are */
    int64_t row_bytes, pieces, groups;
    char *x; /* tile by tile: [depth, rows] of floats, or [depth / BLOCK, rows] of InputBlock */
    int64_t *order;
    Tile *tiles;
    Expert *experts;
} LinearPass;

static void prepare_task(const void *argument, int64_t index, int thread) {
    const LinearPass *pass = argument;
    const Weight *weight = pass->job->weight;
    const Tile tile = pass->tiles[index / pass->pieces];
    const int64_t start = index % pass->pieces * PIECE, end = min64(start + PIECE, weight->inputs);
    char *to = pass->x + tile.first * pass->row_bytes;
    for (int64_t r = 0; r < tile.rows; r++) {
        const float *from = pass->job->x + pass->order[tile.first + r] / pass->job->fanout * weight->inputs;
        if (pass->integers) {
            InputBlock *blocks = (InputBlock *)to + start / BLOCK * tile.rows + r;
            pass->integers->round_inputs(weight->layout, from + start, end - start, blocks, tile.rows);
        } else {
            for (int64_t k = start; k < min64(start + PIECE, pass->depth); k++)
                ((float *)to)[k * tile.rows + r] = k < end ? from[k] : 0;
        }
    }
}

static void write_tile(const LinearPass *pass, Tile tile, int64_t column, float sums[][GROUP]) {
    const Linear *job = pass->job;
    const int64_t width = min64(GROUP, job->weight->outputs - column);
    for (int64_t r = 0; r < tile.rows; r++) {
        int64_t at = pass->order[tile.first + r] * job->stride + column;
        for (int64_t i = 0; i < width; i += LANES) {
            vec y = load(&sums[r][i]);
            if (job->bias) y += load_some(job->bias + column + i, width - i, 0);
            if (job->residual) y += load_some(job->residual + at + i, width - i, 0);
            store_some(job->out + at + i, width - i, y);
        }
    }
}

static void linear_task(const void *argument, int64_t index, int thread) {
    const LinearPass *pass = argument;
    const Weight *weight = pass->job->weight;
    const Expert *expert = &pass->experts[index / pass->groups];
    const char *group = expert->weight + index % pass->groups * weight->group_bytes;
    _Alignas(64) float sums[MAX_TILE_ROWS][GROUP];
    Sweep sweep = {.weight = group, .layout = weight->layout, .blocks = pass->depth / BLOCK, .sums = sums[0],
                   .panel_bytes = weight->group_bytes / (GROUP / PANEL), .tiles = expert->tile_count};
    for (; sweep.tile < sweep.tiles; sweep.tile++) {
        const Tile tile = expert->tiles[sweep.tile];
        const void *x = sweep.x = (const InputBlock *)(pass->x + tile.first * pass->row_bytes);
        if (pass->integers) pass->integers->sweep(&sweep, tile.rows);
        else float_tiles[weight->format][tile.rows](x, group, pass->depth, sums);
        write_tile(pass, tile, index % pass->groups * GROUP, sums);
    }
}

static int64_t tiles_for(const LinearPass *pass, int64_t rows) {
    if (!pass->integers) return ceil_div(rows, TILE_ROWS);
    const int64_t most = pass->integers->tile_rows;
    return ceil_div(rows, rows <= 2 * most ? most : min64(most, USUAL_INTEGER_ROWS));
}

static bool linear(const Queue *queue, const Linear *job) {
    const Weight *weight = job->weight;
    LinearPass pass = {job, weight->layout ? queue->level.integers : NULL};
    pass.depth = round_up(weight->inputs, pass.integers ? BLOCK : weight->format == DENSE ? DENSE_INPUTS : 2);
    pass.row_bytes = pass.integers ? pass.depth / BLOCK * sizeof(InputBlock) : pass.depth * sizeof(float);
    pass.pieces = ceil_div(weight->inputs, PIECE);
    pass.groups = ceil_div(weight->outputs, GROUP);
    const int64_t x_bytes = round_up(job->rows * pass.row_bytes, 64);
    pass.x = pool_scratch(queue->pool, x_bytes + job->rows * (sizeof *pass.order + sizeof(Tile) + sizeof(Expert)));
    if (!pass.x) return false;
    pass.order = (int64_t *)(pass.x + x_bytes);
    pass.tiles = (Tile *)(pass.order + job->rows);
    pass.experts = (Expert *)(pass.tiles + job->rows);

    int64_t sorted = 0, tile_count = 0, expert_count = 0;
    for (int64_t expert = 0; expert < job->experts; expert++) {
        const int64_t first = sorted;
        for (int64_t row = 0; row < job->rows; row++)
            if (!job->routes || job->routes[row] == expert) pass.order[sorted++] = row;
        const int64_t rows = sorted - first, tiles = tiles_for(&pass, rows);
        if (!rows) continue;
        const char *data = weight->data + expert * pass.groups * weight->group_bytes;
        pass.experts[expert_count++] = (Expert){data, pass.tiles + tile_count, tiles};
        for (int64_t t = 0; t < tiles; t++)
            pass.tiles[tile_count++] = (Tile){first + rows * t / tiles, rows * (t + 1) / tiles - rows * t / tiles};
    }
    pool_run(queue->pool, prepare_task, &pass, tile_count * pass.pieces);
    pool_run(queue->pool, linear_task, &pass, expert_count * pass.groups);
    return true;
}
