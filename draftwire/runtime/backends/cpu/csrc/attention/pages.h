/* The layout of a KV page, and how new keys and values are written to it. runtime/cache/kv_layout.py defines it. */

#define SPLIT_TOKENS 256 /* keys that share one softmax. Splits are counted from position 0 of the row */
#define SPLIT_PAGES (SPLIT_TOKENS / PAGE_TOKENS)
#define INT16_NORM 32000 /* a vector of int16 has this L2 norm, so that the dot product of two fits in 32 bits */

enum { KEYS, VALUES };

INLINE bool is_integer(int64_t format) { return format == I16 || format == I8; }
INLINE int64_t width_of(const Attention *job) { return round_up(job->head_dim, PAGE_TOKENS); }

/* Return the bytes of one head's keys, or of its values, in a page. Integers are followed by a scale for each token. */
INLINE int64_t code_bytes(const Attention *job) { return PAGE_TOKENS * width_of(job) * format_bytes(job->format); }
INLINE int64_t half_bytes(const Attention *job) {
    return code_bytes(job) + is_integer(job->format) * PAGE_TOKENS * sizeof(float);
}

/* Return one head's KEYS or VALUES in the page of `position`. */
static char *kv_in_page(const Attention *job, const Span *span, int64_t position, int64_t head, int half) {
    char *page = job->batch->pages[span->pages + (position - span->start) / PAGE_TOKENS];
    return page + ((job->layer * job->kv_heads + head) * 2 + half) * half_bytes(job);
}

/* Round x[n] to integers of this format, and return the scale by which they give x back. NaN reaches the scale. */
static float quantize_head(int64_t format, const float *x, int64_t n, int16_t *codes) {
    vec squares = {0};
    int32_t amax = 0; /* compared as integers, so that NaN wins */
    for (int64_t i = 0; i < n; i += LANES) squares += load_partial(x + i, n - i, 0) * load_partial(x + i, n - i, 0);
    for (int64_t i = 0; format == I8 && i < n; i++) amax = max64(amax, fp32_to_bits(x[i]) & 0x7fffffff);
    const float scale = (format == I8 ? fp32_from_bits(amax) / 127 : sqrtf(lane_sum(squares)) / INT16_NORM) + 1e-20f;
    const float inverse = 1 / scale;
    for (int64_t i = 0; i < n; i++) codes[i] = nearest_int(x[i] * inverse);
    return scale;
}

/* Write one token's key or value x[head_dim] to its slot. */
static void store_head(const Attention *job, char *to, int half, int64_t slot, const float *x) {
    const int64_t format = job->format, dim = job->head_dim, width = width_of(job);
    if (!is_integer(format)) {
        for (int64_t i = 0; i < dim; i++) {
            const int64_t at = half == KEYS ? i * PAGE_TOKENS + slot : slot * width + i;
            if (format == F32) ((float *)to)[at] = x[i];
            else ((uint16_t *)to)[at] = format == F16 ? fp32_to_fp16(x[i]) : fp32_to_bf16(x[i]);
        }
        return;
    }
    int16_t codes[dim];
    ((float *)(to + code_bytes(job)))[slot] = quantize_head(format, x, dim, codes);
    for (uint64_t i = 0; i < (uint64_t)dim; i++) { /* the two numbers that one instruction sums lie side by side */
        const uint64_t row = half == KEYS ? i : i / PAGE_TOKENS * PAGE_TOKENS + slot;
        const uint64_t column = half == KEYS ? (uint64_t)slot : i % PAGE_TOKENS;
        const uint64_t at = (row / 2 * PAGE_TOKENS + column) * 2 + row % 2;
        if (format == I16) ((int16_t *)to)[at] = codes[i];
        else ((int8_t *)to)[at] = codes[i];
    }
}

/* A few queries of one KV head, whose sums fit in registers, and the keys of one split that they see. */
typedef struct {
    const Attention *job;
    const Span *span;
    int64_t head, first;               /* `first` is the split's first position */
    int64_t count;                     /* queries */
    int64_t from[MAX_STEP_QUERIES], to[MAX_STEP_QUERIES]; /* query q sees [from, to) of the split; both ascend */
    const float *queries;              /* [count, width] */
    const int16_t *query_codes;        /* [count, width] */
    const float *query_scales;         /* [count] */
    float *partials;                   /* [count, PARTIAL_HEADER + width] */
    int64_t step, steps; /* this step's index among those that read the split; they divide the prefetching */
} AttentionStep;

/* A partial result is a maximum score, the sum of exp(score - maximum), and the values weighted by those terms. */
enum { MAXIMUM, TOTAL, PARTIAL_HEADER = 16 };

#define SCORE_STRIDE (SPLIT_TOKENS + 16) /* a query's scores, and room to pad them to whole vectors */

/* Return 2^x for x <= 0, within 3 ulp. It is 0 below -126.5, and keeps NaN. It has half the steps of v_expf. */
INLINE vec v_exp2f(vec x) {
    static const float minimax[] = {0.00132647273f, 0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    x = v_max(splat(-127), x);
    const vec shifted = x + (0x1.8p23f + 127); /* rounds x into the low bits, as a biased exponent */
    const vec fraction = x - (shifted - (0x1.8p23f + 127));
    vec sum = splat(minimax[0]);
    UNROLL for (int i = 1; i < 6; i++) sum = madd(sum, fraction, splat(minimax[i]));
    return sum * (vec)((uvec)shifted << 23);
}

/* Replace dot products x[n] by exp(score - maximum), where a score is x * scale before any cap, and fill in a partial
 * result's header. The terms are padded with zeros to a whole vector. */
static void softmax_terms(const Attention *job, float *x, int64_t n, float scale, float *partial) {
    if (job->soft_cap) vec_soft_cap(x, x, n, scale, job->soft_cap), scale = 1;
    store(x + n, splat(-INFINITY));
    vec maxima = splat(-INFINITY), sum = {0};
    for (int64_t i = 0; i < n; i += LANES) maxima = v_max(load(x + i), maxima);
    float maximum = maxima[0];
    UNROLL for (int i = 1; i < LANES; i++) maximum = maxima[i] > maximum ? maxima[i] : maximum;
    const float to_base_2 = scale * 1.44269504f;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < n; i += LANES) {
        const vec term = v_exp2f((load(x + i) - maximum) * to_base_2);
        store(x + i, term);
        sum += term;
    }
    partial[TOTAL] = lane_sum(sum);
    partial[MAXIMUM] = maximum * scale;
}
