/* Ops on one row at a time: RMS norm, gated activations, soft-capping and the parts of a softmax. */

/* Return the maximum of x[n], or NaN if any element is NaN. */
static float vec_max(const float *x, int64_t n) {
    vec max_value = splat(-INFINITY);
    ivec is_nan = {0};
    for (int64_t i = 0; i < n; i += LANES) { /* the maximum in each lane */
        vec v = load_partial(x + i, n - i, -INFINITY);
        max_value = blend(v > max_value, v, max_value);
        is_nan |= v != v;
    }
    float result = -INFINITY;
    for (int i = 0; i < LANES; i++) { /* the maximum over the lanes */
        if (is_nan[i]) return NAN;
        if (max_value[i] > result) result = max_value[i];
    }
    return result;
}

/* Return the sum of exp((x - max_value) * scale) over x[n], and write the terms to `out` unless that is NULL. */
static float vec_exp_sum(const float *x, float *out, int64_t n, float max_value, float scale) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec term = v_expf((load_partial(x + i, n - i, -INFINITY) - max_value) * scale);
        if (out) store_partial(out + i, n - i, term);
        sum += term;
    }
    return lane_sum(sum);
}

/* out[n] = x / sqrt(mean(x^2) + eps) * weight. A NULL weight counts as ones. */
static void rms_norm(const float *x, const float *weight, float *out, int64_t n, float eps) {
    vec squares = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        vec v = load_partial(x + i, n - i, 0);
        squares = madd(v, v, squares);
    }
    float scale = 1 / sqrtf(lane_sum(squares) / n + eps);
    for (int64_t i = 0; i < n; i++) out[i] = weight ? x[i] * scale * weight[i] : x[i] * scale;
}

/* Normalise each `width` columns of one row, add the residual, and scale. */
static void norm_task(const void *arg, int64_t row, int thread) {
    const Norm *job = arg;
    const int64_t n = job->num_norms * job->width;
    float *out = job->out + row * n;
    for (int64_t i = 0; i < n; i += job->width)
        rms_norm(job->x + row * n + i, job->weight, out + i, job->width, job->eps);
    for (int64_t i = 0; job->residual && i < n; i++) out[i] += job->residual[row * n + i];
    for (int64_t i = 0; job->scale != 1 && i < n; i++) out[i] *= (float)job->scale;
}

/* Return silu(x), gelu(x) in its tanh form, or sigmoid(x). Each is x or 1, divided by 1 + exp(-f(x)). */
INLINE vec activate(int64_t activation, vec x) {
    const vec exponent = activation == GELU ? (x + 0.044715f * x * x * x) * 1.5957691f : x;
    return (activation == SIGMOID ? splat(1) : x) / (1 + v_expf(-exponent));
}

/* Return gpt-oss's gated product. A NaN passes through its limits. */
INLINE vec clamped_swiglu(vec gate, vec value) {
    const vec limit = splat(7);
    gate = blend(gate > limit, limit, gate);
    value = blend(value > limit, limit, blend(value < -limit, -limit, value));
    return gate / (1 + v_expf(-1.702f * gate)) * (value + 1);
}

/* out[width] = activation(gates) * values, for one row. */
static void gated_task(const void *arg, int64_t row, int thread) {
    const Gated *job = arg;
    const int64_t n = job->width;
    const float *gates = job->gates + row * job->gate_stride, *values = job->values + row * job->value_stride;
    for (int64_t i = 0; i < n; i += LANES) {
        const vec gate = job->broadcast_gate ? splat(*gates) : load_partial(gates + i, n - i, 0);
        const vec value = load_partial(values + i, n - i, 0);
        const bool is_clamped = job->activation == CLAMPED_SWIGLU;
        const vec product = is_clamped ? clamped_swiglu(gate, value) : activate(job->activation, gate) * value;
        store_partial(job->out + row * n + i, n - i, product);
    }
}

/* out[n] = cap * tanh(x * scale / cap) */
static void vec_soft_cap(const float *x, float *out, int64_t n, float scale, float cap) {
    for (int64_t i = 0; i < n; i += LANES)
        store_partial(out + i, n - i, cap - 2 * cap / (1 + v_expf(load_partial(x + i, n - i, 0) * (2 * scale / cap))));
}

static void soft_cap_task(const void *arg, int64_t row, int thread) {
    const SoftCap *job = arg;
    vec_soft_cap(job->x + row * job->width, job->out + row * job->width, job->width, 1, job->cap);
}

static void logsumexp_task(const void *arg, int64_t row, int thread) {
    const LogSumExp *job = arg;
    const float *x = job->x + row * job->width;
    float max_value = vec_max(x, job->width);
    job->out[row] = max_value + logf(vec_exp_sum(x, NULL, job->width, max_value, 1));
}

/* Define an op that runs one task for each row. */
#define ROWWISE(op, Job)                                   \
    static bool op(const Runner *runner, const Job *job) { \
        pool_run(runner->pool, op##_task, job, job->rows); \
        return true;                                       \
    }

ROWWISE(norm, Norm)
ROWWISE(gated, Gated)
ROWWISE(soft_cap, SoftCap)
ROWWISE(logsumexp, LogSumExp)
