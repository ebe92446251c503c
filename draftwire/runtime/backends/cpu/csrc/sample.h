/* Keyed sampling: truncate, add counter-based Gumbel noise, take the argmax.
 * docs/protocol.md defines the noise; noise.py is the same function in Python. */

#define GOLDEN 0x9e3779b97f4a7c15ULL

/* Tokens that score this far below the best are left out of the softmax that gives its confidence. */
#define SOFTMAX_MARGIN 6.0

typedef struct {
    const Sample *job;
    float *scratch; /* per thread: logits [width] and unnormalised probabilities [width] */
} SampleContext;

static uint64_t splitmix64(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    return z ^ z >> 31;
}

/* Map x to an integer that sorts in descending order of x. */
static uint32_t sort_key(float x) {
    uint32_t bits = fp32_to_bits(x + 0.0f); /* -0 ties with +0 */
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

/* Apply top-k (with NULL weights, which count 1 each) or top-p to logits[n]. Keep the fewest largest logits whose
 * weights add up to `need`, lowest ids first among equals, and set the rest to -inf. It is a radix select. */
static void keep_top(float *logits, const float *weights, int64_t n, double need) {
    uint32_t cutoff = 0, known_bits = 0;
    for (int shift = 22; shift >= 0; shift -= 11) { /* find the cutoff key 11 bits at a time */
        double mass[2048] = {0};
        for (int64_t i = 0; i < n; i++) { /* histogram of the keys that match the cutoff's known bits */
            uint32_t key = sort_key(logits[i]);
            if ((key & known_bits) == cutoff && logits[i] > -INFINITY)
                mass[key >> shift & 2047] += weights ? weights[i] : 1;
        }
        int last = 2047, digit = 0;
        while (last > 0 && mass[last] == 0) last--;
        while (digit < last && mass[digit] < need) need -= mass[digit++]; /* the bucket in which `need` is reached */
        cutoff |= (uint32_t)digit << shift;
        known_bits |= 2047u << shift;
    }
    for (int64_t i = 0; i < n; i++) { /* mask what lies past the cutoff */
        uint32_t key = sort_key(logits[i]);
        if (key > cutoff || (key == cutoff && need <= 0)) logits[i] = -INFINITY;
        else if (key == cutoff) need -= weights ? weights[i] : 1;
    }
}

/* Sample one row of logits [width]: ban, truncate, and take the argmax of the noisy scores. */
static void sample_task(const void *arg, int64_t row, int thread) {
    const SampleContext *ctx = arg;
    const Sample *job = ctx->job;
    const SampleRequest *request = &job->sample_requests[row];
    const int64_t n = job->width;
    const double temperature = request->temperature;
    float *logits = ctx->scratch + thread * 2 * n, *weights = logits + n;

    memcpy(logits, job->logits + row * n, n * sizeof(float));
    if (request->banned >= 0 && request->banned < n) logits[request->banned] = -INFINITY;
    if (request->also_banned >= 0 && request->also_banned < n) logits[request->also_banned] = -INFINITY;
    const float max_value = vec_max(logits, n);
    job->tokens[row] = -1;
    job->confidences[row] = 0;
    if (!isfinite(max_value)) return;

    double min_score = -INFINITY;
    if (temperature > 0) {
        if (request->top_k > 0 && request->top_k < n) keep_top(logits, NULL, n, request->top_k);
        if (request->top_p < 1) {
            vec_exp_sum(logits, weights, n, max_value, fmin(1 / temperature, 1e30));
            double total = 0;
            for (int64_t i = 0; i < n; i++) total += weights[i];
            keep_top(logits, weights, n, request->top_p * total);
        }
        if (request->min_p > 0) min_score = temperature * log(request->min_p);
    }

    /* Take the argmax of (logit - max_value) + temperature * noise, with a running softmax denominator. */
    const uint64_t key = splitmix64(splitmix64(request->seed + GOLDEN) + (request->position + 1) * GOLDEN);
    double best = -INFINITY, denominator = 0;
    double threshold = -4 * temperature - SOFTMAX_MARGIN; /* noise is above -4, so the best score exceeds this */
    for (int64_t i = 0; i < n; i++) {
        double score = (double)logits[i] - max_value;
        if (score < min_score || score == -INFINITY) continue;
        int64_t id = job->ids ? job->ids[i] : i;
        if (temperature > 0) {
            uint64_t bits = splitmix64(key + (uint64_t)(id + 1) * GOLDEN);
            /* With k leading ones in `bits` the noise is under (k + 1) ln 2. This bound skips most logarithms. */
            if (score + temperature * 0.7 * (__builtin_clzll(~bits | 1) + 1) < threshold) continue;
            score -= temperature * log(-log(((bits >> 12) + 0.5) * 0x1p-52));
        }
        if (score < threshold) continue;
        if (score > best) {
            denominator = denominator * exp(best - score) + 1;
            best = score;
            threshold = best - SOFTMAX_MARGIN;
            job->tokens[row] = id;
        } else {
            denominator += exp(score - best);
        }
    }
    job->confidences[row] = 1 / denominator;
}

static bool sample(const Runner *runner, const Sample *job) {
    SampleContext ctx = {job, pool_scratch(runner->pool, pool_threads(runner->pool) * 2 * job->width * sizeof(float))};
    if (!ctx.scratch) return false;
    pool_run(runner->pool, sample_task, &ctx, job->rows);
    return true;
}
