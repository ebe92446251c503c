/* Keyed sampling: truncate, add counter-based Gumbel noise, take the argmax.
 * docs/protocol.md defines the noise; noise.py is the same function in Python. */

#define GOLDEN 0x9e3779b97f4a7c15ULL

/* Rivals further behind the winner than this many logits are left out of its confidence. */
#define RIVAL_MARGIN 6.0

typedef struct {
    const Sample *job;
    float *scratch; /* per thread: 2 x width */
} SamplePass;

static uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    return z ^ z >> 31;
}

/* An integer that falls as x rises. */
static uint32_t rank_key(float x) {
    uint32_t bits = bits_of(x + 0.0f); /* -0 ties with +0 */
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

/* Keeps the fewest best logits whose weights (1 each, if NULL) reach `need`, lowest ids first among
 * equals, and sets the rest to -inf. A radix select: three passes and no sort. */
static void keep_best(float *logits, const float *weights, int64_t n, double need) {
    uint32_t edge = 0, known = 0;
    for (int shift = 22; shift >= 0; shift -= 11) {
        double mass[2048] = {0};
        for (int64_t i = 0; i < n; i++) {
            uint32_t key = rank_key(logits[i]);
            if ((key & known) == edge && logits[i] > -INFINITY) mass[key >> shift & 2047] += weights ? weights[i] : 1;
        }
        int last = 2047, digit = 0;
        while (last > 0 && mass[last] == 0) last--;
        while (digit < last && mass[digit] < need) need -= mass[digit++];
        edge |= (uint32_t)digit << shift;
        known |= 2047u << shift;
    }
    for (int64_t i = 0; i < n; i++) {
        uint32_t key = rank_key(logits[i]);
        if (key > edge || (key == edge && need <= 0)) logits[i] = -INFINITY;
        else if (key == edge) need -= weights ? weights[i] : 1;
    }
}

static void sample_task(const void *argument, int64_t row, int thread) {
    const SamplePass *pass = argument;
    const Sample *job = pass->job;
    const Pick *pick = &job->picks[row];
    const int64_t n = job->width;
    const double temperature = pick->temperature;
    float *logits = pass->scratch + thread * 2 * n, *weights = logits + n;

    memcpy(logits, job->logits + row * n, n * sizeof(float));
    if (pick->banned >= 0 && pick->banned < n) logits[pick->banned] = -INFINITY;
    if (pick->also_banned >= 0 && pick->also_banned < n) logits[pick->also_banned] = -INFINITY;
    const float top = largest(logits, n);
    job->tokens[row] = -1;
    job->confidences[row] = 0;
    if (!isfinite(top)) return;

    double lowest = -INFINITY;
    if (temperature > 0) {
        if (pick->top_k > 0 && pick->top_k < n) keep_best(logits, NULL, n, pick->top_k);
        if (pick->top_p < 1) {
            exp_sum(logits, weights, n, top, fmin(1 / temperature, 1e30));
            double total = 0;
            for (int64_t i = 0; i < n; i++) total += weights[i];
            keep_best(logits, weights, n, pick->top_p * total);
        }
        if (pick->min_p > 0) lowest = temperature * log(pick->min_p);
    }

    /* A score is (logit - top) + temperature * noise. */
    const uint64_t key = mix(mix(pick->seed + GOLDEN) + (pick->position + 1) * GOLDEN);
    double best = -INFINITY, rivals = 0;
    double bar = -4 * temperature - RIVAL_MARGIN; /* noise is above -4, so the winner clears this */
    for (int64_t i = 0; i < n; i++) {
        double score = (double)logits[i] - top;
        if (score < lowest || score == -INFINITY) continue;
        int64_t id = job->ids ? job->ids[i] : i;
        if (temperature > 0) {
            uint64_t bits = mix(key + (uint64_t)(id + 1) * GOLDEN);
            /* With k leading ones the noise is under (k + 1) ln 2, which spares most logarithms. */
            if (score + temperature * 0.7 * (__builtin_clzll(~bits | 1) + 1) < bar) continue;
            score -= temperature * log(-log(((bits >> 12) + 0.5) * 0x1p-52));
        }
        if (score < bar) continue;
        if (score > best) {
            rivals = rivals * exp(best - score) + 1;
            best = score;
            bar = best - RIVAL_MARGIN;
            job->tokens[row] = id;
        } else {
            rivals += exp(score - best);
        }
    }
    job->confidences[row] = 1 / rivals;
}

static bool sample(const Queue *queue, const Sample *job) {
    SamplePass pass = {job, pool_scratch(queue->pool, pool_threads(queue->pool) * 2 * job->width * sizeof(float))};
    if (!pass.scratch) return false;
    pool_run(queue->pool, sample_task, &pass, job->rows);
    return true;
}
