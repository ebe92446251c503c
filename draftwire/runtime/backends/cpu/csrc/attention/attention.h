/* Causal attention with RoPE over a paged KV cache, as in flash attention.
 *
 * New keys and values are stored first and read back like any others, at the cache's precision. A query gets a partial
 * result from each split of the keys, and these are merged in order. The splits are fixed, so a query gets the same
 * bits whichever queries share its tile, and whether one thread reads all the splits or each has its own.
 */

#include "pages.h"

#include "float_step.h"
#include "integer_step.h"

#define TILE_QUERIES 48 /* they all read a split while it is in the CPU's cache */

/* Some of a row's [tokens, gqa_ratio] queries of a KV head, and the splits that any of them sees. */
typedef struct {
    const Span *span;
    int64_t first, count, first_split, splits;
    int64_t first_task; /* where its splits start among those of all tiles */
} QueryTile;

typedef struct {
    const Attention *job;
    const QuantKernels *quant;
    QueryTile *tiles;
    int64_t tile_count, split_count, tokens, gqa_ratio;
    int64_t tile_floats;   /* of the partial results of one tile */
    float *queries;        /* [kv_heads, tokens, gqa_ratio, width], after RoPE */
    int16_t *query_codes;  /* the same as integers, for a cache of integers */
    float *query_scales;
    float *thread_partials; /* [threads, 2, tile_floats] */
    float *split_partials;  /* [kv_heads, split_count, tile_floats] if each split is a task, or NULL */
} AttentionContext;

/* Apply the optional RMS norm, and then NeoX-style RoPE, to one head x[head_dim] in place. */
static void norm_and_rope(const Attention *job, float *x, const float *norm_weight, int64_t token, int64_t rotary_row) {
    int64_t half = job->rotary_pairs;
    const float *cosines = job->batch->rotary + (token * job->rotary_rows + rotary_row) * half, *sines = cosines + half;
    if (norm_weight) rms_norm(x, norm_weight, x, job->head_dim, job->eps);
    for (int64_t i = 0; i < half; i++) { /* rotate the pair (i, half + i) */
        float a = x[i], b = x[half + i];
        x[i] = a * cosines[i] - b * sines[i];
        x[half + i] = b * cosines[i] + a * sines[i];
    }
}

static float *qkv_head(const Attention *job, int64_t token, int64_t head) {
    return job->qkv + (token * (job->heads + 2 * job->stores_kv * job->kv_heads) + head) * job->head_dim;
}

static int64_t query_index(const AttentionContext *ctx, const Span *span, int64_t head, int64_t query) {
    return (head * ctx->tokens + span->first) * ctx->gqa_ratio + query;
}

/* For one row and one KV head, rotate the queries, and write the new keys and values to the cache. */
static void prepare_task(const void *arg, int64_t index, int thread) {
    const AttentionContext *ctx = arg;
    const Attention *job = ctx->job;
    const Span *span = &job->batch->spans[index / job->kv_heads];
    const int64_t head = index % job->kv_heads, dim = job->head_dim, width = width_of(job);
    for (int64_t q = 0; q < span->count * ctx->gqa_ratio; q++) {
        const int64_t token = span->first + q / ctx->gqa_ratio, at = query_index(ctx, span, head, q);
        float *query = memset(ctx->queries + at * width, 0, width * sizeof(float));
        memcpy(query, qkv_head(job, token, head * ctx->gqa_ratio + q % ctx->gqa_ratio), dim * sizeof(float));
        norm_and_rope(job, query, job->q_norm, token, job->rotary_rows - 2);
        if (is_integer(job->format))
            ctx->query_scales[at] = quantize_head(I16, query, width, ctx->query_codes + at * width);
    }
    for (int64_t i = 0; job->stores_kv && i < span->count; i++) {
        const int64_t token = span->first + i, position = span->position + i;
        float *key = qkv_head(job, token, job->heads + head), *value = key + job->kv_heads * dim;
        norm_and_rope(job, key, job->k_norm, token, 0);
        if (job->value_norm) rms_norm(value, NULL, value, dim, job->eps);
        store_head(job, kv_in_page(job, span, position, head, KEYS), KEYS, position % PAGE_TOKENS, key);
        store_head(job, kv_in_page(job, span, position, head, VALUES), VALUES, position % PAGE_TOKENS, value);
    }
}

/* A tile's query `q` sees the positions from `seen_from` up to `seen_to`. */
static int64_t seen_to(const AttentionContext *ctx, const QueryTile *tile, int64_t q) {
    return tile->span->position + (tile->first + q) / ctx->gqa_ratio + 1;
}

static int64_t seen_from(const AttentionContext *ctx, const QueryTile *tile, int64_t q) {
    return ctx->job->window ? max64(0, seen_to(ctx, tile, q) - ctx->job->window) : 0;
}

/* Compute a tile's partial results for one split. A query that sees none of it gets a total of zero. */
static void attend_split(const AttentionContext *ctx, const QueryTile *tile, int64_t head, int64_t split,
                         float *partials) {
    const Attention *job = ctx->job;
    const int64_t width = width_of(job), stride = PARTIAL_HEADER + width;
    AttentionStep step = {job, tile->span, head, .first = split * SPLIT_TOKENS};
    int64_t first = 0, end = tile->count;
    for (; first < end && seen_to(ctx, tile, first) <= step.first; first++) partials[first * stride + TOTAL] = 0;
    for (; first < end && seen_from(ctx, tile, end - 1) >= step.first + SPLIT_TOKENS; end--)
        partials[(end - 1) * stride + TOTAL] = 0;
    step.steps = ceil_div(end - first, is_integer(job->format) ? INTEGER_STEP_QUERIES : FLOAT_STEP_QUERIES);
    for (int64_t q = first; q < end; q += step.count, step.step++) {
        const int64_t at = query_index(ctx, tile->span, head, tile->first + q);
        step.count = ceil_div(end - q, step.steps - step.step);
        for (int64_t i = 0; i < step.count; i++) {
            step.from[i] = max64(0, seen_from(ctx, tile, q + i) - step.first);
            step.to[i] = min64(SPLIT_TOKENS, seen_to(ctx, tile, q + i) - step.first);
        }
        step.queries = ctx->queries + at * width;
        step.query_codes = ctx->query_codes + at * width;
        step.query_scales = ctx->query_scales + at;
        step.partials = partials + q * stride;
        if (is_integer(job->format)) attend_integers(ctx->quant, &step);
        else attend_floats(&step);
    }
}

static void split_task(const void *arg, int64_t index, int thread) {
    const AttentionContext *ctx = arg;
    const QueryTile *tile = ctx->tiles;
    const int64_t task = index % ctx->split_count;
    while (task >= tile->first_task + tile->splits) tile++;
    attend_split(ctx, tile, index / ctx->split_count, tile->first_split + task - tile->first_task,
                 ctx->split_partials + index * ctx->tile_floats);
}

/* Add one query's partial result to another, after scaling both to the larger maximum. */
static void merge_partial(float *into, const float *next, int64_t width) {
    if (next[TOTAL] == 0) return;
    if (into[TOTAL] == 0) return (void)memcpy(into, next, (PARTIAL_HEADER + width) * sizeof(float));
    const float maximum = into[MAXIMUM] > next[MAXIMUM] ? into[MAXIMUM] : next[MAXIMUM];
    const vec factors = v_expf((vec){into[MAXIMUM], next[MAXIMUM]} - maximum);
    into[MAXIMUM] = maximum;
    into[TOTAL] = into[TOTAL] * factors[0] + next[TOTAL] * factors[1];
    for (int64_t d = PARTIAL_HEADER; d < PARTIAL_HEADER + width; d += LANES)
        store(into + d, madd(load(into + d), splat(factors[0]), load(next + d) * factors[1]));
}

/* Merge the splits of one tile and one KV head, computing them unless they had tasks, and write its outputs. */
static void tile_task(const void *arg, int64_t index, int thread) {
    const AttentionContext *ctx = arg;
    const Attention *job = ctx->job;
    const QueryTile *tile = &ctx->tiles[index % ctx->tile_count];
    const int64_t head = index / ctx->tile_count, width = width_of(job), stride = PARTIAL_HEADER + width;
    float *merged = ctx->thread_partials + 2 * thread * ctx->tile_floats, *next = merged + ctx->tile_floats;
    for (int64_t q = 0; q < tile->count; q++) merged[q * stride + TOTAL] = 0;
    for (int64_t s = 0; s < tile->splits; s++) {
        if (!ctx->split_partials) attend_split(ctx, tile, head, tile->first_split + s, next);
        else next = ctx->split_partials + (head * ctx->split_count + tile->first_task + s) * ctx->tile_floats;
        for (int64_t q = 0; q < tile->count; q++) merge_partial(merged + q * stride, next + q * stride, width);
    }
    for (int64_t q = 0; q < tile->count; q++, merged += stride) {
        const int64_t token = tile->span->first + (tile->first + q) / ctx->gqa_ratio;
        const int64_t query_head = head * ctx->gqa_ratio + (tile->first + q) % ctx->gqa_ratio;
        float *out = job->out + (token * job->heads + query_head) * job->head_dim;
        if (job->sinks) merged[TOTAL] += expf(job->sinks[query_head] - merged[MAXIMUM]);
        for (int64_t d = 0; d < job->head_dim; d++) out[d] = merged[PARTIAL_HEADER + d] / merged[TOTAL];
    }
}

/* Cut each row's queries into even tiles, and count them. They are listed too, unless `ctx->tiles` is NULL. */
static void list_tiles(AttentionContext *ctx) {
    const PagedBatch *batch = ctx->job->batch;
    ctx->tile_count = ctx->split_count = ctx->tokens = 0;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const int64_t queries = span->count * ctx->gqa_ratio, tiles = ceil_div(queries, TILE_QUERIES);
        ctx->tokens += span->count;
        for (int64_t t = 0; t < tiles; t++, ctx->tile_count++) {
            QueryTile tile = {span, queries * t / tiles, queries * (t + 1) / tiles - queries * t / tiles};
            tile.first_split = seen_from(ctx, &tile, 0) / SPLIT_TOKENS;
            tile.splits = ceil_div(seen_to(ctx, &tile, tile.count - 1), SPLIT_TOKENS) - tile.first_split;
            tile.first_task = ctx->split_count;
            ctx->split_count += tile.splits;
            ctx->tile_floats = max64(ctx->tile_floats, tile.count * (PARTIAL_HEADER + width_of(ctx->job)));
            if (ctx->tiles) ctx->tiles[ctx->tile_count] = tile;
        }
    }
}

static bool attention(const Runner *runner, const Attention *job) {
    AttentionContext ctx = {job, runner->level.quant, .gqa_ratio = job->heads / job->kv_heads};
    list_tiles(&ctx);
    const int64_t threads = pool_threads(runner->pool), queries = ctx.tokens * job->heads, width = width_of(job);
    /* With few tiles for the threads, as when one long row decodes, each split is a task of its own. */
    const bool has_split_tasks = ctx.tile_count * job->kv_heads < 4 * threads && ctx.split_count > 2 * ctx.tile_count;
    const int64_t partials = (2 * threads + has_split_tasks * job->kv_heads * ctx.split_count) * ctx.tile_floats;
    const int64_t floats = partials + queries * width + queries * width / 2 + round_up(queries, 2);
    ctx.thread_partials = pool_scratch(runner->pool, floats * sizeof(float) + ctx.tile_count * sizeof(QueryTile));
    if (!ctx.thread_partials) return false;
    ctx.split_partials = has_split_tasks ? ctx.thread_partials + 2 * threads * ctx.tile_floats : NULL;
    ctx.queries = ctx.thread_partials + partials;
    ctx.query_codes = (int16_t *)(ctx.queries + queries * width);
    ctx.query_scales = (float *)(ctx.query_codes + queries * width);
    ctx.tiles = (QueryTile *)(ctx.thread_partials + floats);
    list_tiles(&ctx);
    pool_run(runner->pool, prepare_task, &ctx, job->batch->span_count * job->kv_heads);
    if (has_split_tasks) pool_run(runner->pool, split_task, &ctx, ctx.split_count * job->kv_heads);
    pool_run(runner->pool, tile_task, &ctx, ctx.tile_count * job->kv_heads);
    return true;
}
