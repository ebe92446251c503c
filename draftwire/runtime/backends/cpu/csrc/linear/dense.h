/* `multiply` for DENSE weights. With fewer registers than AVX-512 has, unpacking costs more than the
 * bytes save, so the other levels never see this format. */
#if LANES == 16

/* Adds four inputs' products for two panels. `quad` is the half of their blocks. */
INLINE void dense_step(const int rows, const int quad, const float *inputs, const char *block, int64_t panel_bytes,
                       __m512i table, vec sum[][4], const int v) {
    __m512i high[2];
    UNROLL for (int j = 0; j < 2; j++) {
        uvec codes = (uvec)load(block + j * panel_bytes) >> 4 * quad & 0x0f0f0f0f;
        high[j] = _mm512_shuffle_epi8(table, (__m512i)codes);
    }
    UNROLL for (int pair = 0; pair < 2; pair++) {
        uvec both[2];
        UNROLL for (int j = 0; j < 2; j++) {
            __m512i low = (__m512i)load(block + j * panel_bytes + 64 + 64 * quad);
            both[j] = (uvec)(pair ? _mm512_unpackhi_epi8(low, high[j]) : _mm512_unpacklo_epi8(low, high[j]));
        }
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(inputs[(4 * quad + 2 * pair + half) * rows + r]);
                UNROLL for (int j = 0; j < 2; j++) sum[r][v + j] = madd(input, widen(both[j], half), sum[r][v + j]);
            }
            FENCE;
        }
    }
}

INLINE void multiply_dense(const int rows, const float *x, const char *group, int64_t depth, float sums[][GROUP]) {
    const int vectors = rows <= 5 ? 4 : 2;
    const int64_t panel_bytes = depth / DENSE_INPUTS * DENSE_BLOCK;
    const DenseHeader *header = (const DenseHeader *)group;
    const __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)header->table));
    const char *weight = (const char *)(header + 1);
    for (int first = 0; first < GROUP; first += vectors * PANEL, weight += vectors * panel_bytes) {
        const bool last = first + vectors * PANEL == GROUP;
        const char *next = last ? group + DENSE_GROUP_BYTES(depth) + sizeof *header : weight + vectors * panel_bytes;
        vec sum[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
        const float *inputs = x;
        for (int64_t at = 0; at < panel_bytes; at += DENSE_BLOCK, inputs += DENSE_INPUTS * rows) {
            const char *ahead = (at + PREFETCH_BYTES < panel_bytes ? weight : next - panel_bytes) + at + PREFETCH_BYTES;
            UNROLL for (int quad = 0; quad < 2; quad++) UNROLL for (int v = 0; v < vectors; v += 2) {
                UNROLL for (int j = v; j < v + 2; j++)
                    for (int line = 2 * quad; line < 2 + quad; line++) PREFETCH(ahead + j * panel_bytes + 64 * line);
                dense_step(rows, quad, inputs, weight + v * panel_bytes + at, panel_bytes, table, sum, v);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) store(&sums[r][first + v * PANEL], sum[r][v]);
    }
    for (const Stray *stray = (const Stray *)weight, *end = stray + header->stray_count; stray < end; stray++) {
        float value = widen(stray->bits + (uvec){0}, 0)[0];
        UNROLL for (int r = 0; r < rows; r++) sums[r][stray->output] += x[stray->input * rows + r] * value;
    }
}

#else
#define multiply_dense(...) __builtin_trap()
#endif
