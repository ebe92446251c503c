/* Attention over one split of a cache of floats, with products in fp32. */

#define FLOAT_STEP_QUERIES (LANES == 16 ? 8 : 3)
#define PAGE_VECTORS (PAGE_TOKENS / LANES) /* vectors that hold one float for each token of a page */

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
    vec sum[FLOAT_STEP_QUERIES][PAGE_VECTORS];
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
    if (n <= FLOAT_STEP_QUERIES && queries == n) {           \
        if (format == F16) page_matmul_impl(F16, n, p);      \
        else if (format == F32) page_matmul_impl(F32, n, p); \
        else page_matmul_impl(BF16, n, p);                   \
    }
    COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6) COUNT(7) COUNT(8)
#undef COUNT
}

/* Add weights[queries, from:to] @ V[from:to] to the partial results of the queries from `q` on. */
static void add_values(const AttentionStep *step, int64_t q, int64_t queries, const float weights[][SCORE_STRIDE],
                       int64_t from, int64_t to) {
    const Attention *job = step->job;
    const int64_t bytes = format_bytes(job->format), width = width_of(job), stride = PARTIAL_HEADER + width;
    const int64_t last = step->span->position + step->span->count - 1;
    while (from < to) { /* each page */
        const int64_t slot = from % PAGE_TOKENS, tokens = min64(PAGE_TOKENS - slot, to - from);
        const char *values = kv_in_page(job, step->span, step->first + from, step->head, VALUES) + slot * width * bytes;
        const char *next = kv_in_page(job, step->span, min64(step->first + from + tokens, last), step->head, VALUES);
        for (int64_t d = 0; d < width; d += PAGE_TOKENS) /* each PAGE_TOKENS columns of the head */
            page_matmul(job->format, queries,
                        &(PageMatmul){step->partials + q * stride + PARTIAL_HEADER + d, &weights[q][from],
                                      values + d * bytes, next + d * bytes, stride, SCORE_STRIDE, width, tokens});
        from += tokens;
    }
}

static void attend_floats(const AttentionStep *step) {
    const Attention *job = step->job;
    const int64_t count = step->count, width = width_of(job), *from = step->from, *to = step->to;
    const int64_t last = step->span->position + step->span->count - 1;
    _Alignas(64) float scores[FLOAT_STEP_QUERIES][SCORE_STRIDE];
    memset(scores, 0, count * sizeof scores[0]);
    for (int64_t at = from[0] / PAGE_TOKENS * PAGE_TOKENS; at < to[count - 1]; at += PAGE_TOKENS) { /* Q K^T, by page */
        const char *keys = kv_in_page(job, step->span, step->first + at, step->head, KEYS);
        const char *next = kv_in_page(job, step->span, min64(step->first + at + PAGE_TOKENS, last), step->head, KEYS);
        page_matmul(job->format, count, &(PageMatmul){&scores[0][at], step->queries, keys, next, SCORE_STRIDE, width,
                                                      PAGE_TOKENS, job->head_dim});
    }
    for (int64_t q = 0; q < count; q++) {
        float *partial = step->partials + q * (PARTIAL_HEADER + width);
        softmax_terms(job, &scores[q][from[q]], to[q] - from[q], job->scale, partial);
        memset(partial + PARTIAL_HEADER, 0, width * sizeof(float));
    }
    /* Positions that all queries see are summed for all at once, and those before and after them query by query.
     * Masking with zero would not work: a slot that was rolled back may hold NaN. */
    const int64_t shared_from = from[count - 1], shared_to = max64(shared_from, to[0]);
    for (int64_t q = 0; q < count; q++) add_values(step, q, 1, scores, from[q], min64(shared_from, to[q]));
    add_values(step, 0, count, scores, shared_from, shared_to);
    for (int64_t q = 0; q < count; q++) add_values(step, q, 1, scores, shared_to, to[q]);
}
