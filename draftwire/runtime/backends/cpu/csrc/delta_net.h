/* Gated DeltaNet behind its convolution. It always goes step by step, so a token's bits depend on no chunking,
 * and replaying kept inputs gives the state that their first pass gave.
 *
 * A task is one value head of one row. The columns of a state are independent, so it takes a strip of them, which
 * fits the nearest cache, through all the steps.
 */

#define STATE_VECTORS 4
#define STATE_STRIP (STATE_VECTORS * LANES)

typedef struct {
    const DeltaNet *job;
    int64_t channels, width; /* of a token's inputs: those that are convolved, and all */
    int64_t step_floats;     /* a step's query, key, value (padded to strips), strength and decay */
    int64_t thread_floats;   /* a strip of the state, then the steps and one more */
    float *scratch;
} DeltaNetPass;

static const float *input_of(const DeltaNetPass *pass, const RecurrentRow *row, int64_t index) {
    if (index >= row->past_count) return pass->job->x + (row->first + index - row->past_count) * pass->width;
    return row->past + (index * pass->job->batch->layers + pass->job->layer) * pass->width;
}

static void convolve(const DeltaNetPass *pass, const RecurrentRow *row, int64_t step, int64_t column, int64_t n, float *out) {
    for (int64_t i = 0; i < n; i += LANES) {
        vec sum = splat(0);
        for (int64_t tap = 0; tap < pass->job->kernel; tap++)
            sum = madd(load_some(input_of(pass, row, step + tap) + column + i, n - i, 0),
                       load_some(pass->job->convolution + tap * pass->channels + column + i, n - i, 0), sum);
        store_some(out + i, n - i, activate(SILU, sum));
    }
}

static void prepare_step(const DeltaNetPass *pass, const RecurrentRow *row, int64_t step, int64_t head, float *to) {
    const DeltaNet *job = pass->job;
    const int64_t dim = job->key_dim;
    const int64_t key_head = job->tiled ? head % job->key_heads : head / (job->value_heads / job->key_heads);
    for (int part = 0; part < 2; part++) {
        float *x = to + part * dim;
        convolve(pass, row, step, (part * job->key_heads + key_head) * dim, dim, x);
        rms_norm(x, NULL, x, dim, 1e-6f / dim); /* which leaves a length of sqrt(dim) */
        const float scale = part ? 1 / sqrtf(dim) : 1.0f / dim;
        for (int64_t i = 0; i < dim; i++) x[i] *= scale;
    }
    memset(to + 2 * dim, 0, (pass->step_floats - 2 * dim) * sizeof(float));
    convolve(pass, row, step, 2 * job->key_heads * dim + head * job->value_dim, job->value_dim, to + 2 * dim);
    const float *gates = input_of(pass, row, step + job->kernel - 1) + pass->channels + head;
    const float time = gates[job->value_heads] + job->bias[head];
    to[pass->step_floats - 2] = 1 / (1 + expf(-gates[0]));
    to[pass->step_floats - 1] = expf(job->rate[head] * (time > 20 ? time : log1pf(expf(time))));
}

static void delta_net_task(const void *argument, int64_t index, int thread) {
    const DeltaNetPass *pass = argument;
    const DeltaNet *job = pass->job;
    const RecurrentRow *row = &job->batch->rows[index / job->value_heads];
    const int64_t head = index % job->value_heads, dim = job->key_dim, width = job->value_dim;
    const int64_t inputs = row->past_count + row->count, steps = inputs - job->kernel + 1, replayed = steps - row->count;
    const int64_t state_at = (job->layer * job->value_heads + head) * dim * width;
    vec (*strip)[STATE_VECTORS] = (void *)(pass->scratch + thread * pass->thread_floats);
    float *prepared = (float *)(strip + dim);

    for (int64_t i = row->settle + head; i < inputs; i += job->value_heads)
        memcpy(row->kept + ((i - row->settle) * job->batch->layers + job->layer) * pass->width, input_of(pass, row, i),
               pass->width * sizeof(float));
    for (int64_t i = 0; i < dim * width; i += 16) PREFETCH(row->state + state_at + i);
    for (int64_t step = 0; step < steps; step++) prepare_step(pass, row, step, head, prepared + step * pass->step_floats);
    memset(prepared + steps * pass->step_floats, 0, pass->step_floats * sizeof(float));

#define EACH_VECTOR UNROLL for (int v = 0; v < STATE_VECTORS; v++)
    for (int64_t column = 0; column < width; column += STATE_STRIP) {
        const int64_t left = width - column;
        vec recalled[STATE_VECTORS] = {0}; /* the next step's key times the state, summed as the state is made */
        for (int64_t i = 0; i < dim; i++) EACH_VECTOR {
            strip[i][v] = load_some(row->state + state_at + i * width + column + v * LANES, max64(0, left - v * LANES), 0);
            recalled[v] = madd(splat(prepared[dim + i]), strip[i][v], recalled[v]);
        }
        for (int64_t step = 0; step < steps; step++) {
            const float *query = prepared + step * pass->step_floats, *key = query + dim, *next = query + pass->step_floats;
            const float strength = next[-2], decay = next[-1];
            vec change[STATE_VECTORS], out[STATE_VECTORS] = {0};
            EACH_VECTOR {
                change[v] = (load(key + dim + column + v * LANES) - recalled[v] * decay) * strength;
                recalled[v] = splat(0);
            }
            for (int64_t i = 0; i < dim; i++) EACH_VECTOR {
                const vec state = madd(splat(key[i]), change[v], strip[i][v] * decay);
                out[v] = madd(splat(query[i]), state, out[v]);
                recalled[v] = madd(splat(next[dim + i]), state, recalled[v]);
                strip[i][v] = state;
            }
            if (step >= replayed) {
                float *to = job->out + ((row->first + step - replayed) * job->value_heads + head) * width + column;
                EACH_VECTOR store_some(to + v * LANES, max64(0, left - v * LANES), out[v]);
            }
            for (int64_t i = 0; step + 1 == row->settle && i < dim; i++)
                EACH_VECTOR store_some(row->settled + state_at + i * width + column + v * LANES, max64(0, left - v * LANES), strip[i][v]);
        }
    }
}

static bool delta_net(const Queue *queue, const DeltaNet *job) {
    DeltaNetPass pass = {job, 2 * job->key_heads * job->key_dim + job->value_heads * job->value_dim};
    pass.width = pass.channels + 2 * job->value_heads;
    pass.step_floats = 2 * job->key_dim + round_up(job->value_dim, STATE_STRIP) + 2;
    int64_t longest = 0;
    for (int64_t i = 0; i < job->batch->row_count; i++)
        longest = max64(longest, job->batch->rows[i].past_count + job->batch->rows[i].count);
    pass.thread_floats = round_up(job->key_dim * STATE_STRIP + (longest + 1) * pass.step_floats, 16);
    pass.scratch = pool_scratch(queue->pool, pool_threads(queue->pool) * pass.thread_floats * sizeof(float));
    if (!pass.scratch) return false;
    pool_run(queue->pool, delta_net_task, &pass, job->batch->row_count * job->value_heads);
    return true;
}
