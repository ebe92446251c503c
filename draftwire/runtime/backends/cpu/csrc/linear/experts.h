/* Mixture of experts: the routing before the experts' linears, and the weighted sum after them. */

/* Choose one token's top_k experts from scores[experts], and compute their softmax weights. */
static void route_task(const void *arg, int64_t row, int thread) {
    const Route *job = arg;
    const float *scores = job->scores + row * job->experts;
    int32_t *expert_ids = job->expert_ids + row * job->top_k;
    float *expert_weights = job->expert_weights + row * job->top_k;
    /* Keep the best experts so far in ascending order. A better one replaces the worst, or the last of equally bad
     * ones. */
    int64_t worst = 0;
    for (int64_t expert = 0, count = 0; expert < job->experts; expert++) {
        if (count == job->top_k) {
            if (!(scores[expert] > scores[expert_ids[worst]])) continue;
            memmove(expert_ids + worst, expert_ids + worst + 1, (--count - worst) * sizeof *expert_ids);
        }
        expert_ids[count++] = expert;
        worst = 0;
        for (int64_t i = 1; i < count; i++) worst = scores[expert_ids[i]] <= scores[expert_ids[worst]] ? i : worst;
    }
    /* Take the softmax over the chosen experts if `normalised`, and otherwise over all. */
    const float max_value = vec_max(scores, job->experts);
    for (int64_t i = 0; i < job->top_k; i++) expert_weights[i] = scores[expert_ids[i]];
    float total = vec_exp_sum(expert_weights, expert_weights, job->top_k, max_value, 1);
    if (!job->normalised) total = vec_exp_sum(scores, NULL, job->experts, max_value, 1);
    for (int64_t i = 0; i < job->top_k; i++)
        expert_weights[i] = expert_weights[i] / total * (job->scales ? job->scales[expert_ids[i]] : 1);
}

/* out[width] = residual + expert_weights[top_k] @ x[top_k, width], for one token. */
static void combine_task(const void *arg, int64_t row, int thread) {
    const Combine *job = arg;
    const int64_t n = job->width;
    for (int64_t i = 0; i < n; i += LANES) {
        vec sum = job->residual ? load_partial(job->residual + row * n + i, n - i, 0) : splat(0);
        for (int64_t k = row * job->top_k; k < (row + 1) * job->top_k; k++)
            sum = madd(load_partial(job->x + k * n + i, n - i, 0), splat(job->expert_weights[k]), sum);
        store_partial(job->out + row * n + i, n - i, sum);
    }
}

ROWWISE(route, Route)
ROWWISE(combine, Combine)
