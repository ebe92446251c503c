/* Ops on one row at a time: norm, gated activation and the parts of a softmax. */

/* The largest of n floats, or NaN if one of them is. */
static float largest(const float *x, int64_t n) {
    vec top = splat(-INFINITY);
    ivec invalid = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec v = load_some(x + i, n - i, -INFINITY);
        top = blend(v > top, v, top);
        invalid |= v != v;
    }
    float result = -INFINITY;
    for (int i = 0; i < LANES; i++) {
        if (invalid[i]) return NAN;
        if (top[i] > result) result = top[i];
    }
    return result;
}

/* Sums e^((x - top) * scale), and writes the terms to `out` unless that is NULL. */
static float exp_sum(const float *x, float *out, int64_t n, float top, float scale) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec term = exponential((load_some(x + i, n - i, -INFINITY) - top) * scale);
        if (out) store_some(out + i, n - i, term);
        sum += term;
    }
    return lane_sum(sum);
}

/* Without a weight it is 1. */
static void rms_norm(const float *x, const float *weight, float *out, int64_t n, float eps) {
    vec squares = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec v = load_some(x + i, n - i, 0);
        squares = madd(v, v, squares);
    }
    float scale = 1 / sqrtf(lane_sum(squares) / n + eps);
    for (int64_t i = 0; i < n; i++) out[i] = weight ? x[i] * scale * weight[i] : x[i] * scale;
}

static void norm_task(const void *argument, int64_t row, int thread) {
    const Norm *job = argument;
    const int64_t n = job->runs * job->width;
    float *out = job->out + row * n;
    for (int64_t i = 0; i < n; i += job->width) rms_norm(job->x + row * n + i, job->weight, out + i, job->width, job->eps);
    for (int64_t i = 0; job->residual && i < n; i++) out[i] += job->residual[row * n + i];
    for (int64_t i = 0; job->scale != 1 && i < n; i++) out[i] *= (float)job->scale;
}

/* Each is x or 1, over 1 + e^-f(x). */
INLINE vec activate(int64_t activation, vec x) {
    const vec exponent = activation == GELU ? (x + 0.044715f * x * x * x) * 1.5957691f : x;
    return (activation == SIGMOID ? splat(1) : x) / (1 + exponential(-exponent));
}

static void gated_task(const void *argument, int64_t row, int thread) {
    const Gated *job = argument;
    const int64_t n = job->width;
    const float *gates = job->gates + row * job->gate_stride, *values = job->values + row * job->value_stride;
    for (int64_t i = 0; i < n; i += LANES) {
        const vec gate = job->shared ? splat(*gates) : load_some(gates + i, n - i, 0);
        store_some(job->out + row * n + i, n - i, activate(job->activation, gate) * load_some(values + i, n - i, 0));
    }
}

/* cap * tanh(x * scale / cap) */
static void cap_softly(const float *x, float *out, int64_t n, float scale, float cap) {
    for (int64_t i = 0; i < n; i += LANES)
        store_some(out + i, n - i, cap - 2 * cap / (1 + exponential(load_some(x + i, n - i, 0) * (2 * scale / cap))));
}

static void soft_cap_task(const void *argument, int64_t row, int thread) {
    const SoftCap *job = argument;
    cap_softly(job->x + row * job->width, job->out + row * job->width, job->width, 1, job->cap);
}

static void logsumexp_task(const void *argument, int64_t row, int thread) {
    const LogSumExp *job = argument;
    const float *x = job->x + row * job->width;
    float top = largest(x, job->width);
    job->out[row] = top + logf(exp_sum(x, NULL, job->width, top, 1));
}

/* An op that is one task for each row. */
#define ROWWISE(op, Job)                                    \
    static bool op(const Queue *queue, const Job *job) {    \
        pool_run(queue->pool, op##_task, job, job->rows);   \
        return true;                                        \
    }

ROWWISE(norm, Norm)
ROWWISE(gated, Gated)
ROWWISE(soft_cap, SoftCap)
ROWWISE(logsumexp, LogSumExp)
