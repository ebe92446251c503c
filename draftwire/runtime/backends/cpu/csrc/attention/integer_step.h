/* Attention over one split of a cache of integers, with products in int16.
 *
 * A key's scale multiplies its score, and a value's scale its weight. One query's weights are then rounded to integers
 * that sum to INT16_NORM, so that P V fits in 32 bits. An unseen slot gets a weight of zero, which hides any integer.
 */

/* Round weights[n], which are padded with zeros, to integers that sum to about INT16_NORM, and return their scale. */
static float quantize_weights(const float *weights, int64_t n, int16_t *codes) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES) sum += load(weights + i);
    const float scale = lane_sum(sum) / INT16_NORM, inverse = 1 / scale;
    for (int64_t i = 0; i < n; i++) codes[i] = nearest_int(weights[i] * inverse);
    return scale;
}

static void attend_integers(const QuantKernels *quant, const AttentionStep *step) {
    const Attention *job = step->job;
    const int64_t count = step->count, width = width_of(job), stride = PARTIAL_HEADER + width;
    const int64_t first_page = step->from[0] / PAGE_TOKENS, end_page = ceil_div(step->to[count - 1], PAGE_TOKENS);
    const int64_t last = step->span->position + step->span->count - 1;
    const char *pages[SPLIT_PAGES], *next_pages[SPLIT_PAGES]; /* the next split is prefetched meanwhile */
    _Alignas(64) float scales[2][SPLIT_TOKENS], scores[INTEGER_STEP_QUERIES][SCORE_STRIDE];
    _Alignas(64) int16_t weights[INTEGER_STEP_QUERIES][SCORE_STRIDE];
    Int16GemmArgs args = {.prefetch_part = step->step, .prefetch_parts = step->steps};

    for (int64_t page = first_page; page < end_page; page++) { /* scores = Q K^T */
        const int64_t position = step->first + page * PAGE_TOKENS;
        pages[page] = kv_in_page(job, step->span, position, step->head, KEYS);
        next_pages[page] = kv_in_page(job, step->span, min64(position + SPLIT_TOKENS, last), step->head, KEYS);
        for (int half = KEYS; half <= VALUES; half++) {
            const int64_t at = half * half_bytes(job) + code_bytes(job);
            memcpy(&scales[half][page * PAGE_TOKENS], pages[page] + at, PAGE_TOKENS * sizeof(float));
            PREFETCH(next_pages[page] + at), PREFETCH(next_pages[page] + at + 64);
        }
        args.pages = pages + page, args.next_pages = next_pages + page, args.page_count = 1;
        args.factors = step->query_codes, args.factor_stride = width, args.pairs = ceil_div(job->head_dim, 2);
        args.sums = &scores[0][page * PAGE_TOKENS], args.sum_stride = SCORE_STRIDE;
        quant->gemm_int16(&args, job->format, count);
    }

    float weight_scales[INTEGER_STEP_QUERIES];
    for (int64_t q = 0; q < count; q++) {
        const int64_t from = step->from[q], n = step->to[q] - from;
        float *x = &scores[q][from];
        for (int64_t i = 0; i < n; i++) x[i] *= scales[KEYS][from + i];
        softmax_terms(job, x, n, job->scale * step->query_scales[q], step->partials + q * stride);
        for (int64_t i = 0; i < n; i++) x[i] *= scales[VALUES][from + i];
        if (n < SPLIT_TOKENS) memset(weights[q], 0, sizeof weights[q]);
        weight_scales[q] = quantize_weights(x, n, &weights[q][from]);
    }

    args.pages = pages + first_page, args.next_pages = next_pages + first_page, args.page_count = end_page - first_page;
    args.factors = &weights[0][first_page * PAGE_TOKENS], args.factor_stride = SCORE_STRIDE;
    args.pairs = PAGE_TOKENS / 2;
    for (int64_t d = 0; d < width; d += PAGE_TOKENS) { /* outputs = P V, PAGE_TOKENS columns of the head at a time */
        args.offset = half_bytes(job) + d * PAGE_TOKENS * format_bytes(job->format);
        args.sums = step->partials + PARTIAL_HEADER + d, args.sum_stride = stride;
        quant->gemm_int16(&args, job->format, count);
    }
    for (int64_t q = 0; q < count; q++)
        for (int64_t d = 0; d < width; d++) step->partials[q * stride + PARTIAL_HEADER + d] *= weight_scales[q];
}
