/* Gated DeltaNet with its causal convolution. For each token, with the state S [key_dim, value_dim]:
 *
 *     delta = beta * (v - decay * k S);  S = decay * S + k^T delta;  output = q S
 *
 * It always goes token by token, so the bits do not depend on chunking, and replaying saved inputs gives the state
 * that their first pass gave. A task is one value head of one row. The columns of S are independent, so a task takes
 * one strip of them, which fits the L1 cache, through all the steps before it starts on the next.
 */

#define STATE_VECTORS 4
#define STATE_STRIP (STATE_VECTORS * LANES)

typedef struct {
    const DeltaNet *job;
    int64_t channels, width; /* of a token's inputs: those that are convolved, and all */
    int64_t step_floats;     /* a step's q, k, v (padded to whole strips), beta and decay */
    int64_t thread_floats;   /* a strip of the state, then all the steps and one of zeros */
    float *scratch;
} DeltaNetContext;

/* Return a row's input [width] number `index`, counting its saved inputs first and then its new ones. */
static const float *input_at(const DeltaNetContext *ctx, const RecurrentRow *row, int64_t index) {
    if (index >= row->past_count) return ctx->job->x + (row->first + index - row->past_count) * ctx->width;
    return row->past + (index * ctx->job->batch->layers + ctx->job->layer) * ctx->width;
}

/* out[n] = silu(depthwise convolution of the inputs from `step` on), for the channels from `column` on. */
static void convolve(const DeltaNetContext *ctx, const RecurrentRow *row, int64_t step, int64_t column, int64_t n,
                     float *out) {
    for (int64_t i = 0; i < n; i += LANES) {
        vec sum = splat(0);
        for (int64_t tap = 0; tap < ctx->job->kernel; tap++)
            sum = madd(load_partial(input_at(ctx, row, step + tap) + column + i, n - i, 0),
                       load_partial(ctx->job->convolution + tap * ctx->channels + column + i, n - i, 0), sum);
        store_partial(out + i, n - i, activate(SILU, sum));
    }
}

/* Write one step's q, k, v, beta and decay for one value head to to[step_floats]. */
static void prepare_step(const DeltaNetContext *ctx, const RecurrentRow *row, int64_t step, int64_t head, float *to) {
    const DeltaNet *job = ctx->job;
    const int64_t dim = job->key_dim;
    const int64_t key_head = job->tiled ? head % job->key_heads : head / (job->value_heads / job->key_heads);
    for (int part = 0; part < 2; part++) { /* L2-normalise q (part 0) and k (part 1); q is also divided by sqrt(dim) */
        float *x = to + part * dim;
        convolve(ctx, row, step, (part * job->key_heads + key_head) * dim, dim, x);
        rms_norm(x, NULL, x, dim, 1e-6f / dim); /* this leaves a length of sqrt(dim) */
        const float scale = part ? 1 / sqrtf(dim) : 1.0f / dim;
        for (int64_t i = 0; i < dim; i++) x[i] *= scale;
    }
    memset(to + 2 * dim, 0, (ctx->step_floats - 2 * dim) * sizeof(float));
    convolve(ctx, row, step, 2 * job->key_heads * dim + head * job->value_dim, job->value_dim, to + 2 * dim);
    const float *gates = input_at(ctx, row, step + job->kernel - 1) + ctx->channels + head;
    const float dt = gates[job->value_heads] + job->bias[head];
    to[ctx->step_floats - 2] = 1 / (1 + expf(-gates[0])); /* beta = sigmoid(b) */
    /* decay = exp(A softplus(dt)) */
    to[ctx->step_floats - 1] = expf(job->rate[head] * (dt > 20 ? dt : log1pf(expf(dt))));
}

/* Run all the steps of one value head of one row. */
static void delta_net_task(const void *arg, int64_t index, int thread) {
    const DeltaNetContext *ctx = arg;
    const DeltaNet *job = ctx->job;
    const RecurrentRow *row = &job->batch->rows[index / job->value_heads];
    const int64_t head = index % job->value_heads, dim = job->key_dim, width = job->value_dim;
    const int64_t inputs = row->past_count + row->count;
    const int64_t steps = inputs - job->kernel + 1;
    const int64_t replayed = steps - row->count;
    const int64_t state_at = (job->layer * job->value_heads + head) * dim * width;
    vec (*strip)[STATE_VECTORS] = (void *)(ctx->scratch + thread * ctx->thread_floats);
    float *prepared = (float *)(strip + dim);

    /* Save the inputs that a later pass may replay. The row's heads take turns to copy them. */
    for (int64_t i = row->settle + head; i < inputs; i += job->value_heads)
        memcpy(row->kept + ((i - row->settle) * job->batch->layers + job->layer) * ctx->width, input_at(ctx, row, i),
               ctx->width * sizeof(float));
    for (int64_t i = 0; i < dim * width; i += 16) PREFETCH(row->state + state_at + i);
    for (int64_t step = 0; step < steps; step++) prepare_step(ctx, row, step, head, prepared + step * ctx->step_floats);
    memset(prepared + steps * ctx->step_floats, 0, ctx->step_floats * sizeof(float));

#define EACH_VECTOR UNROLL for (int v = 0; v < STATE_VECTORS; v++)
    for (int64_t column = 0; column < width; column += STATE_STRIP) { /* each strip [key_dim, STATE_STRIP] of S */
        const int64_t left = width - column;
        vec k_state[STATE_VECTORS] = {0}; /* k S for the next step, summed while S is written */
        for (int64_t i = 0; i < dim; i++) EACH_VECTOR { /* load the strip */
            const float *from = row->state + state_at + i * width + column;
            strip[i][v] = load_partial(from + v * LANES, max64(0, left - v * LANES), 0);
            k_state[v] = madd(splat(prepared[dim + i]), strip[i][v], k_state[v]);
        }
        for (int64_t step = 0; step < steps; step++) { /* each token */
            const float *query = prepared + step * ctx->step_floats, *key = query + dim;
            const float *next = query + ctx->step_floats;
            const float beta = next[-2], decay = next[-1];
            vec delta[STATE_VECTORS], out[STATE_VECTORS] = {0};
            EACH_VECTOR {
                delta[v] = (load(key + dim + column + v * LANES) - k_state[v] * decay) * beta;
                k_state[v] = splat(0);
            }
            /* Update row i of S, and add its terms of q S and of the next k S. */
            for (int64_t i = 0; i < dim; i++) EACH_VECTOR {
                const vec state = madd(splat(key[i]), delta[v], strip[i][v] * decay);
                out[v] = madd(splat(query[i]), state, out[v]);
                k_state[v] = madd(splat(next[dim + i]), state, k_state[v]);
                strip[i][v] = state;
            }
            if (step >= replayed) { /* only new tokens have an output */
                float *to = job->out + ((row->first + step - replayed) * job->value_heads + head) * width + column;
                EACH_VECTOR store_partial(to + v * LANES, max64(0, left - v * LANES), out[v]);
            }
            /* Write the state back after the step that the caller chose. */
            for (int64_t i = 0; step + 1 == row->settle && i < dim; i++)
                EACH_VECTOR store_partial(row->settled + state_at + i * width + column + v * LANES,
                                          max64(0, left - v * LANES), strip[i][v]);
        }
    }
}

/* Size each thread's scratch memory for the longest row, and run a task for each row and value head. */
static bool delta_net(const Runner *runner, const DeltaNet *job) {
    DeltaNetContext ctx = {job, 2 * job->key_heads * job->key_dim + job->value_heads * job->value_dim};
    ctx.width = ctx.channels + 2 * job->value_heads;
    ctx.step_floats = 2 * job->key_dim + round_up(job->value_dim, STATE_STRIP) + 2;
    int64_t max_inputs = 0;
    for (int64_t i = 0; i < job->batch->row_count; i++)
        max_inputs = max64(max_inputs, job->batch->rows[i].past_count + job->batch->rows[i].count);
    ctx.thread_floats = round_up(job->key_dim * STATE_STRIP + (max_inputs + 1) * ctx.step_floats, 16);
    ctx.scratch = pool_scratch(runner->pool, pool_threads(runner->pool) * ctx.thread_floats * sizeof(float));
    if (!ctx.scratch) return false;
    pool_run(runner->pool, delta_net_task, &ctx, job->batch->row_count * job->value_heads);
    return true;
}
