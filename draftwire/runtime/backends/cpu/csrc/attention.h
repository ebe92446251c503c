/* Rotary causal attention over a paged KV cache.
 *
 * New keys and values are stored first and read back like any others, at the cache's precision.
 * A score sums over the head's width in order and an output over positions in order, so a query
 * gets the same bits whichever queries share its tile.
 */

#define QUERIES (LANES == 16 ? 8 : 3) /* per tile: they share each load of a key or value */
#define STRIP (PAGE_TOKENS / LANES)

typedef struct {
    const Span *span;
    int64_t first, count; /* among the span's queries of one KV head, token by token */
} QueryTile;

typedef struct {
    const Attention *job;
    const QueryTile *tiles;
    int64_t tile_count;
    int64_t width;   /* head_dim, padded */
    int64_t longest; /* row, padded to whole pages */
    float *scratch;  /* per thread: QUERIES x (longest + 2 * width) */
} AttentionPass;

static void scatter(int64_t format, char *to, int64_t at, int64_t stride, const float *from, int64_t n) {
    for (int64_t i = 0; i < n; i++, at += stride) {
        if (format == F32) ((float *)to)[at] = from[i];
        else ((uint16_t *)to)[at] = format == F16 ? to_f16(from[i]) : to_bf16(from[i]);
    }
}

/* One head's keys (part 0) or values (part 1) in the page that holds `position`. */
static char *slab(const AttentionPass *pass, const Span *span, int64_t position, int64_t head, int part) {
    const Attention *job = pass->job;
    int64_t index = (job->layer * job->kv_heads + head) * 2 + part;
    return job->batch->pages[span->pages + position / PAGE_TOKENS] + index * PAGE_TOKENS * pass->width * format_bytes(job->format);
}

static void rotate(const Attention *job, float *x, const float *norm_weight, int64_t token) {
    int64_t half = job->rotated;
    const float *cosines = job->batch->rotary + token * 2 * half, *sines = cosines + half;
    if (norm_weight) rms_norm(x, norm_weight, x, job->head_dim, job->eps);
    for (int64_t i = 0; i < half; i++) {
        float a = x[i], b = x[half + i];
        x[i] = a * cosines[i] - b * sines[i];
        x[half + i] = b * cosines[i] + a * sines[i];
    }
}

static float *head_of(const Attention *job, int64_t token, int64_t head) {
    return job->qkv + (token * (job->heads + 2 * job->stores * job->kv_heads) + head) * job->head_dim;
}

static void store_task(const void *argument, int64_t index, int thread) {
    const AttentionPass *pass = argument;
    const Attention *job = pass->job;
    const Span *span = &job->batch->spans[index / job->kv_heads];
    int64_t head = index % job->kv_heads;
    for (int64_t i = 0; i < span->count; i++) {
        int64_t token = span->first + i, position = span->position + i, slot = position % PAGE_TOKENS;
        float *key = head_of(job, token, job->heads + head), *value = key + job->kv_heads * job->head_dim;
        rotate(job, key, job->k_norm, token);
        if (job->value_norm) rms_norm(value, NULL, value, job->head_dim, job->eps);
        scatter(job->format, slab(pass, span, position, head, 0), slot, PAGE_TOKENS, key, job->head_dim);
        scatter(job->format, slab(pass, span, position, head, 1), slot * pass->width, 1, value, job->head_dim);
    }
}

/* sums[q][0..PAGE_TOKENS) += factors[q][i] * matrix[i][0..PAGE_TOKENS), for each i below `steps`.
 * Both products of attention have this form. */
typedef struct {
    float *sums;
    const float *factors;
    const char *matrix;
    const char *upcoming; /* the same place in the next page, to prefetch */
    int64_t sum_stride, factor_stride, matrix_stride, steps;
} Product;

INLINE void accumulate_as(const int format, const int queries, const Product *p) {
    vec sum[QUERIES][STRIP];
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < STRIP; v++) sum[q][v] = load(p->sums + q * p->sum_stride + v * LANES);
    for (int64_t i = 0; i < p->steps; i++) {
        for (int line = 0; line < PAGE_TOKENS * format_bytes(format); line += 64)
            __builtin_prefetch(p->upcoming + i * p->matrix_stride * format_bytes(format) + line);
        UNROLL for (int v = 0; v < STRIP; v++) {
            vec element = load_as(format, p->matrix, i * p->matrix_stride + v * LANES);
            UNROLL for (int q = 0; q < queries; q++)
                sum[q][v] = madd(splat(p->factors[q * p->factor_stride + i]), element, sum[q][v]);
        }
    }
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < STRIP; v++) store(p->sums + q * p->sum_stride + v * LANES, sum[q][v]);
}

static void accumulate(int64_t format, int64_t queries, const Product *p) {
#define COUNT(n)                                          \
    if (n <= QUERIES && queries == n) {                   \
        if (format == F16) accumulate_as(F16, n, p);      \
        else if (format == F32) accumulate_as(F32, n, p); \
        else accumulate_as(BF16, n, p);                   \
    }
    COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6) COUNT(7) COUNT(8)
#undef COUNT
}

/* Adds the values at positions from..to, weighted, to each query's output. */
static void mix_values(const AttentionPass *pass, const Span *span, int64_t head, int64_t queries,
                       const float *weights, float *outputs, int64_t from, int64_t to) {
    int64_t bytes = format_bytes(pass->job->format), width = pass->width;
    while (from < to) {
        int64_t slot = from % PAGE_TOKENS, steps = min64(PAGE_TOKENS - slot, to - from);
        const char *values = slab(pass, span, from, head, 1) + slot * width * bytes;
        const char *upcoming = slab(pass, span, min64(from + steps, to - 1), head, 1);
        for (int64_t d = 0; d < width; d += PAGE_TOKENS)
            accumulate(pass->job->format, queries, &(Product){outputs + d, weights + from, values + d * bytes,
                                                              upcoming + d * bytes, width, pass->longest, width, steps});
        from += steps;
    }
}

static void attend_task(const void *argument, int64_t index, int thread) {
    const AttentionPass *pass = argument;
    const Attention *job = pass->job;
    const QueryTile *tile = &pass->tiles[index % pass->tile_count];
    const Span *span = tile->span;
    const int64_t head = index / pass->tile_count, sharing = job->heads / job->kv_heads;
    const int64_t count = tile->count, width = pass->width, longest = pass->longest, dim = job->head_dim;
    float *scores = pass->scratch + thread * QUERIES * (longest + 2 * width);
    float *queries = scores + QUERIES * longest, *outputs = queries + QUERIES * width;

    int64_t from[QUERIES] = {0}, to[QUERIES] = {0}; /* what each query sees; both ascend with q */
    float *results[QUERIES], totals[QUERIES];
    for (int64_t q = 0; q < count; q++) {
        int64_t i = (tile->first + q) / sharing, query_head = head * sharing + (tile->first + q) % sharing;
        to[q] = span->position + i + 1;
        from[q] = job->window ? max64(0, to[q] - job->window) : 0;
        results[q] = job->out + ((span->first + i) * job->heads + query_head) * dim;
        memcpy(queries + q * width, head_of(job, span->first + i, query_head), dim * sizeof(float));
        rotate(job, queries + q * width, job->q_norm, span->first + i);
    }

    int64_t end = to[count - 1];
    for (int64_t at = from[0] / PAGE_TOKENS * PAGE_TOKENS; at < end; at += PAGE_TOKENS) {
        const char *upcoming = at + PAGE_TOKENS < end ? slab(pass, span, at + PAGE_TOKENS, head, 0)
                                                      : slab(pass, span, from[0], head, 1);
        for (int64_t q = 0; q < count; q++) memset(scores + q * longest + at, 0, PAGE_TOKENS * sizeof(float));
        accumulate(job->format, count, &(Product){scores + at, queries, slab(pass, span, at, head, 0), upcoming,
                                                  longest, width, PAGE_TOKENS, dim});
    }
    for (int64_t q = 0; q < count; q++) {
        float *seen = scores + q * longest + from[q];
        const int64_t n = to[q] - from[q];
        if (job->soft_cap) cap_softly(seen, seen, n, job->scale, job->soft_cap);
        totals[q] = exp_sum(seen, seen, n, largest(seen, n), job->soft_cap ? 1 : job->scale);
    }

    /* Positions that all queries see are mixed together, the edges query by query. A weight of zero
     * would not do for the edges: a slot that was rolled back may hold NaN. */
    int64_t shared_from = from[count - 1], shared_to = max64(shared_from, to[0]);
    memset(outputs, 0, count * width * sizeof(float));
    for (int64_t q = 0; q < count; q++)
        mix_values(pass, span, head, 1, scores + q * longest, outputs + q * width, from[q], min64(shared_from, to[q]));
    mix_values(pass, span, head, count, scores, outputs, shared_from, shared_to);
    for (int64_t q = 0; q < count; q++) {
        mix_values(pass, span, head, 1, scores + q * longest, outputs + q * width, shared_to, to[q]);
        for (int64_t d = 0; d < dim; d++) results[q][d] = outputs[q * width + d] / totals[q];
    }
}

static bool attention(const Queue *queue, const Attention *job) {
    AttentionPass pass = {.job = job, .width = round_up(job->head_dim, PAGE_TOKENS)};
    int64_t sharing = job->heads / job->kv_heads;
    for (const Span *span = job->batch->spans; span < job->batch->spans + job->batch->span_count; span++) {
        pass.tile_count += ceil_div(span->count * sharing, QUERIES);
        pass.longest = max64(pass.longest, round_up(span->position + span->count, PAGE_TOKENS));
    }
    int64_t floats = pool_threads(queue->pool) * QUERIES * (pass.longest + 2 * pass.width);
    pass.scratch = pool_scratch(queue->pool, floats * sizeof(float) + pass.tile_count * sizeof(QueryTile));
    if (!pass.scratch) return false;
    QueryTile *tile = (QueryTile *)(pass.scratch + floats);
    pass.tiles = tile;
    for (const Span *span = job->batch->spans; span < job->batch->spans + job->batch->span_count; span++)
        for (int64_t first = 0; first < span->count * sharing; first += QUERIES)
            *tile++ = (QueryTile){span, first, min64(QUERIES, span->count * sharing - first)};
    if (job->stores) pool_run(queue->pool, store_task, &pass, job->batch->span_count * job->kv_heads);
    pool_run(queue->pool, attend_task, &pass, pass.tile_count * job->kv_heads);
    return true;
}
