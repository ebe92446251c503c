/* What comes before and after the linears of routed experts. */

static void route_task(const void *argument, int64_t row, int thread) {
    const Route *job = argument;
    const float *scores = job->scores + row * job->experts;
    int32_t *routes = job->routes + row * job->top_k;
    float *shares = job->shares + row * job->top_k;
    /* The list stays ascending. A newcomer displaces the worst so far, and of equals that is the latest. */
    int64_t worst = 0;
    for (int64_t expert = 0, count = 0; expert < job->experts; expert++) {
        if (count == job->top_k) {
            if (!(scores[expert] > scores[routes[worst]])) continue;
            memmove(routes + worst, routes + worst + 1, (--count - worst) * sizeof *routes);
        }
        routes[count++] = expert;
        worst = 0;
        for (int64_t i = 1; i < count; i++) worst = scores[routes[i]] <= scores[routes[worst]] ? i : worst;
    }
    const float top = largest(scores, job->experts);
    for (int64_t i = 0; i < job->top_k; i++) shares[i] = scores[routes[i]];
    float total = exp_sum(shares, shares, job->top_k, top, 1);
    if (!job->normalised) total = exp_sum(scores, NULL, job->experts, top, 1);
    for (int64_t i = 0; i < job->top_k; i++) shares[i] = shares[i] / total * (job->scales ? job->scales[routes[i]] : 1);
}

static void combine_task(const void *argument, int64_t row, int thread) {
    const Combine *job = argument;
    const int64_t n = job->width;
    for (int64_t i = 0; i < n; i += LANES) {
        vec sum = job->residual ? load_some(job->residual + row * n + i, n - i, 0) : splat(0);
        for (int64_t k = row * job->top_k; k < (row + 1) * job->top_k; k++)
            sum = madd(load_some(job->x + k * n + i, n - i, 0), splat(job->shares[k]), sum);
        store_some(job->out + row * n + i, n - i, sum);
    }
}

ROWWISE(route, Route)
ROWWISE(combine, Combine)
