/* Causal attention with RoPE over a paged KV cache.
 *
 * New keys and values are stored first and read back like any others, at the cache's precision.
 * A score sums over head_dim in order and an output over positions in order, so a query
 * gets the same bits whichever queries share its tile.
 */

#define QUERY_TILE (LANES == 16 ? 8 : 3) /* queries in a tile, which share each load of a key or value */
#define PAGE_VECTORS (PAGE_TOKENS / LANES) /* vectors that hold one float for each token of a page */

typedef struct {
    const Span *span;
    int64_t first, count; /* its queries, among the row's [tokens, gqa_ratio] queries of one KV head */
} QueryTile;

typedef struct {
    const Attention *job;
    const QueryTile *tiles;
    int64_t tile_count;
    int64_t width;   /* head_dim, padded to a multiple of PAGE_TOKENS */
    int64_t max_kv_len; /* positions in the longest row, padded to whole pages */
    float *scratch;  /* per thread: scores [QUERY_TILE, max_kv_len], then queries and outputs [QUERY_TILE, width] */
} AttentionContext;

/* Convert from[n] to the cache's format, and write element i to to[at + i * stride]. */
static void store_strided(int64_t format, char *to, int64_t at, int64_t stride, const float *from, int64_t n) {
    for (int64_t i = 0; i < n; i++, at += stride) {
        if (format == F32) ((float *)to)[at] = from[i];
        else ((uint16_t *)to)[at] = format == F16 ? fp32_to_fp16(from[i]) : fp32_to_bf16(from[i]);
    }
}

/* Return one head's keys [width, PAGE_TOKENS] (part 0) or values [PAGE_TOKENS, width] (part 1) in `position`'s page. */
static char *kv_in_page(const AttentionContext *ctx, const Span *span, int64_t position, int64_t head, int part) {
    const Attention *job = ctx->job;
    int64_t index = (job->layer * job->kv_heads + head) * 2 + part;
    char *page = job->batch->pages[span->pages + position / PAGE_TOKENS];
    return page + index * PAGE_TOKENS * ctx->width * format_bytes(job->format);
}

/* Apply the optional RMS norm, and then NeoX-style RoPE, to one head x[head_dim] in place. */
static void norm_and_rope(const Attention *job, float *x, const float *norm_weight, int64_t token) {
    int64_t half = job->rotary_pairs;
    const float *cosines = job->batch->rotary + token * 2 * half, *sines = cosines + half;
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

/* Write one row's new keys (after RoPE) and values for one KV head to the cache. */
static void store_kv_task(const void *arg, int64_t index, int thread) {
    const AttentionContext *ctx = arg;
    const Attention *job = ctx->job;
    const Span *span = &job->batch->spans[index / job->kv_heads];
    int64_t head = index % job->kv_heads;
    for (int64_t i = 0; i < span->count; i++) { /* each new token */
        int64_t token = span->first + i, position = span->position + i, slot = position % PAGE_TOKENS;
        float *key = qkv_head(job, token, job->heads + head), *value = key + job->kv_heads * job->head_dim;
        norm_and_rope(job, key, job->k_norm, token);
        if (job->value_norm) rms_norm(value, NULL, value, job->head_dim, job->eps);
        store_strided(job->format, kv_in_page(ctx, span, position, head, 0), slot, PAGE_TOKENS, key, job->head_dim);
        char *values = kv_in_page(ctx, span, position, head, 1);
        store_strided(job->format, values, slot * ctx->width, 1, value, job->head_dim);
    }
}

/* Both products of attention, Q K^T and P V, are made of this one:
 * sums[queries, PAGE_TOKENS] += factors[queries, steps] @ matrix[steps, PAGE_TOKENS]. */
typedef struct {
    float *sums;
    const float *factors;
    const char *matrix;
    const char *prefetch; /* the same place in the next page, to prefetch */
    int64_t sum_stride, factor_stride, matrix_stride, steps;
} PageMatmul;

/* Compute a PageMatmul with its sums in registers. `format` and `queries` are compile-time constants. */
INLINE void page_matmul_impl(const int format, const int queries, const PageMatmul *p) {
    vec sum[QUERY_TILE][PAGE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) sum[q][v] = load(p->sums + q * p->sum_stride + v * LANES);
    for (int64_t i = 0; i < p->steps; i++) { /* sum[q] += factors[q][i] * matrix[i] */
        for (int line = 0; line < PAGE_TOKENS * format_bytes(format); line += 64)
            __builtin_prefetch(p->prefetch + i * p->matrix_stride * format_bytes(format) + line);
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
            vec element = load_as(format, p->matrix, i * p->matrix_stride + v * LANES);
            UNROLL for (int q = 0; q < queries; q++)
                sum[q][v] = madd(splat(p->factors[q * p->factor_stride + i]), element, sum[q][v]);
        }
    }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) store(p->sums + q * p->sum_stride + v * LANES, sum[q][v]);
}

/* Dispatch to the page_matmul_impl that is specialised for this format and number of queries. */
static void page_matmul(int64_t format, int64_t queries, const PageMatmul *p) {
#define COUNT(n)                                             \
    if (n <= QUERY_TILE && queries == n) {                   \
        if (format == F16) page_matmul_impl(F16, n, p);      \
        else if (format == F32) page_matmul_impl(F32, n, p); \
        else page_matmul_impl(BF16, n, p);                   \
    }
    COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6) COUNT(7) COUNT(8)
#undef COUNT
}

/* outputs[queries, width] += weights[queries, from:to] @ V[from:to, width] */
static void add_values(const AttentionContext *ctx, const Span *span, int64_t head, int64_t queries,
                       const float *weights, float *outputs, int64_t from, int64_t to) {
    int64_t bytes = format_bytes(ctx->job->format), width = ctx->width;
    while (from < to) { /* each page */
        int64_t slot = from % PAGE_TOKENS, steps = min64(PAGE_TOKENS - slot, to - from);
        const char *values = kv_in_page(ctx, span, from, head, 1) + slot * width * bytes;
        const char *prefetch = kv_in_page(ctx, span, min64(from + steps, to - 1), head, 1);
        for (int64_t d = 0; d < width; d += PAGE_TOKENS) /* each PAGE_TOKENS columns of the head */
            page_matmul(ctx->job->format, queries, &(PageMatmul){outputs + d, weights + from, values + d * bytes,
                        prefetch + d * bytes, width, ctx->max_kv_len, width, steps});
        from += steps;
    }
}

/* Compute softmax(Q K^T * scale) V for one tile of queries and one KV head. */
static void attend_task(const void *arg, int64_t index, int thread) {
    const AttentionContext *ctx = arg;
    const Attention *job = ctx->job;
    const QueryTile *tile = &ctx->tiles[index % ctx->tile_count];
    const Span *span = tile->span;
    const int64_t head = index / ctx->tile_count, gqa_ratio = job->heads / job->kv_heads;
    const int64_t count = tile->count, width = ctx->width, max_kv_len = ctx->max_kv_len, dim = job->head_dim;
    float *scores = ctx->scratch + thread * QUERY_TILE * (max_kv_len + 2 * width);
    float *queries = scores + QUERY_TILE * max_kv_len, *outputs = queries + QUERY_TILE * width;

    int64_t from[QUERY_TILE] = {0}, to[QUERY_TILE] = {0}; /* query q sees positions [from, to); both ascend with q */
    float *results[QUERY_TILE], totals[QUERY_TILE];
    for (int64_t q = 0; q < count; q++) { /* gather each query and apply RoPE */
        int64_t i = (tile->first + q) / gqa_ratio, query_head = head * gqa_ratio + (tile->first + q) % gqa_ratio;
        to[q] = span->position + i + 1;
        from[q] = job->window ? max64(0, to[q] - job->window) : 0;
        results[q] = job->out + ((span->first + i) * job->heads + query_head) * dim;
        memcpy(queries + q * width, qkv_head(job, span->first + i, query_head), dim * sizeof(float));
        norm_and_rope(job, queries + q * width, job->q_norm, span->first + i);
    }

    int64_t end = to[count - 1];
    for (int64_t at = from[0] / PAGE_TOKENS * PAGE_TOKENS; at < end; at += PAGE_TOKENS) { /* scores = Q K^T, by page */
        const char *prefetch = at + PAGE_TOKENS < end ? kv_in_page(ctx, span, at + PAGE_TOKENS, head, 0)
                                                      : kv_in_page(ctx, span, from[0], head, 1);
        for (int64_t q = 0; q < count; q++) memset(scores + q * max_kv_len + at, 0, PAGE_TOKENS * sizeof(float));
        page_matmul(job->format, count, &(PageMatmul){scores + at, queries, kv_in_page(ctx, span, at, head, 0),
                    prefetch, max_kv_len, width, PAGE_TOKENS, dim});
    }
    for (int64_t q = 0; q < count; q++) { /* scores = exp(scores - max); totals = their sums */
        float *visible = scores + q * max_kv_len + from[q];
        const int64_t n = to[q] - from[q];
        if (job->soft_cap) vec_soft_cap(visible, visible, n, job->scale, job->soft_cap);
        totals[q] = vec_exp_sum(visible, visible, n, vec_max(visible, n), job->soft_cap ? 1 : job->scale);
    }

    /* outputs = scores @ V / totals. Positions that all queries see are summed for the whole tile, and those before
     * and after them query by query. Masking with zero would not work: a slot that was rolled back may hold NaN. */
    int64_t shared_from = from[count - 1], shared_to = max64(shared_from, to[0]);
    memset(outputs, 0, count * width * sizeof(float));
    for (int64_t q = 0; q < count; q++)
        add_values(ctx, span, head, 1, scores + q * max_kv_len, outputs + q * width, from[q],
                   min64(shared_from, to[q]));
    add_values(ctx, span, head, count, scores, outputs, shared_from, shared_to);
    for (int64_t q = 0; q < count; q++) {
        add_values(ctx, span, head, 1, scores + q * max_kv_len, outputs + q * width, shared_to, to[q]);
        for (int64_t d = 0; d < dim; d++) results[q][d] = outputs[q * width + d] / totals[q];
    }
}

/* Count the query tiles, list them in scratch memory, store the new keys and values, and attend. */
static bool attention(const Runner *runner, const Attention *job) {
    AttentionContext ctx = {.job = job, .width = round_up(job->head_dim, PAGE_TOKENS)};
    int64_t gqa_ratio = job->heads / job->kv_heads;
    for (const Span *span = job->batch->spans; span < job->batch->spans + job->batch->span_count; span++) {
        ctx.tile_count += ceil_div(span->count * gqa_ratio, QUERY_TILE);
        ctx.max_kv_len = max64(ctx.max_kv_len, round_up(span->position + span->count, PAGE_TOKENS));
    }
    int64_t floats = pool_threads(runner->pool) * QUERY_TILE * (ctx.max_kv_len + 2 * ctx.width);
    ctx.scratch = pool_scratch(runner->pool, floats * sizeof(float) + ctx.tile_count * sizeof(QueryTile));
    if (!ctx.scratch) return false;
    QueryTile *tile = (QueryTile *)(ctx.scratch + floats);
    ctx.tiles = tile;
    for (const Span *span = job->batch->spans; span < job->batch->spans + job->batch->span_count; span++)
        for (int64_t first = 0; first < span->count * gqa_ratio; first += QUERY_TILE)
            *tile++ = (QueryTile){span, first, min64(QUERY_TILE, span->count * gqa_ratio - first)};
    if (job->stores_kv) pool_run(runner->pool, store_kv_task, &ctx, job->batch->span_count * job->kv_heads);
    pool_run(runner->pool, attend_task, &ctx, ctx.tile_count * job->kv_heads);
    return true;
}
