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

static void rms_norm(const float *x, const float *weight, float *out, int64_t n, float eps) {
    vec squares = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec v = load_some(x + i, n - i, 0);
        squares = madd(v, v, squares);
    }
    float scale = 1 / sqrtf(lane_sum(squares) / n + eps);
    for (int64_t i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

static void norm_task(const void *argument, int64_t row, int thread) {
    const Norm *job = argument;
    rms_norm(job->x + row * job->width, job->weight, job->out + row * job->width, job->width, job->eps);
}

/* A row of x is `width` gates, then `width` values. */
static void gated_silu_task(const void *argument, int64_t row, int thread) {
    const Rowwise *job = argument;
    int64_t n = job->width;
    const float *gates = job->x + row * 2 * n, *values = gates + n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec gate = load_some(gates + i, n - i, 0);
        store_some(job->out + row * n + i, n - i, gate / (1 + exponential(-gate)) * load_some(values + i, n - i, 0));
    }
}

static void logsumexp_task(const void *argument, int64_t row, int thread) {
    const Rowwise *job = argument;
    const float *x = job->x + row * job->width;
    float top = largest(x, job->width);
    job->out[row] = top + logf(exp_sum(x, NULL, job->width, top, 1));
}

static bool norm(Pool *pool, const Norm *job) {
    pool_run(pool, norm_task, job, job->rows);
    return true;
}

static bool gated_silu(Pool *pool, const Rowwise *job) {
    pool_run(pool, gated_silu_task, job, job->rows);
    return true;
}

static bool logsumexp(Pool *pool, const Rowwise *job) {
    pool_run(pool, logsumexp_task, job, job->rows);
    return true;
}
