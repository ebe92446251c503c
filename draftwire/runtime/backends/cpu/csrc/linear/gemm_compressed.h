/* The float GEMM for BF16_COMPRESSED weights. With fewer registers than AVX-512 has, decompressing costs more than
 * the smaller size saves, so the other SIMD levels never get this format. */
#if LANES == 16

/* Decompress four inputs of two panels, and add their products to sum[rows][v, v + 1]. `quad` says which half of a
 * block. */
INLINE void compressed_step(const int rows, const int quad, const float *inputs, const char *block, int64_t panel_bytes,
                       __m512i table, vec sum[][4], const int v) {
    __m512i high[2];
    UNROLL for (int j = 0; j < 2; j++) { /* look up the high bytes */
        uvec codes = (uvec)load(block + j * panel_bytes) >> 4 * quad & 0x0f0f0f0f;
        high[j] = _mm512_shuffle_epi8(table, (__m512i)codes);
    }
    UNROLL for (int pair = 0; pair < 2; pair++) { /* interleave low and high bytes into pairs of bf16 */
        uvec pairs[2];
        UNROLL for (int j = 0; j < 2; j++) {
            __m512i low = (__m512i)load(block + j * panel_bytes + 64 + 64 * quad);
            pairs[j] = (uvec)(pair ? _mm512_unpackhi_epi8(low, high[j]) : _mm512_unpacklo_epi8(low, high[j]));
        }
        UNROLL for (int half = 0; half < 2; half++) { /* sum += x * weight, for each input of the pair */
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(inputs[(4 * quad + 2 * pair + half) * rows + r]);
                UNROLL for (int j = 0; j < 2; j++)
                    sum[r][v + j] = madd(input, bf16_to_fp32(pairs[j], half), sum[r][v + j]);
            }
            FENCE;
        }
    }
}

/* sums[rows, GROUP] = x[padded_k, rows]^T @ one compressed group */
INLINE void gemm_compressed(const int rows, const float *x, const char *group, int64_t padded_k, float sums[][GROUP]) {
    const int vectors = rows <= 5 ? 4 : 2;
    const int64_t panel_bytes = padded_k / COMPRESSED_INPUTS * COMPRESSED_BYTES;
    const CompressedHeader *header = (const CompressedHeader *)group;
    const __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)header->table));
    const char *weight = (const char *)(header + 1);
    /* The outputs that fit in registers. */
    for (int first = 0; first < GROUP; first += vectors * PANEL, weight += vectors * panel_bytes) {
        const bool last = first + vectors * PANEL == GROUP;
        const char *next = last ? group + COMPRESSED_GROUP_BYTES(padded_k) + sizeof *header
                                : weight + vectors * panel_bytes;
        vec sum[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
        const float *inputs = x;
        /* Each 8 inputs. */
        for (int64_t at = 0; at < panel_bytes; at += COMPRESSED_BYTES, inputs += COMPRESSED_INPUTS * rows) {
            const char *ahead = (at + PREFETCH_BYTES < panel_bytes ? weight : next - panel_bytes) + at + PREFETCH_BYTES;
            UNROLL for (int quad = 0; quad < 2; quad++) UNROLL for (int v = 0; v < vectors; v += 2) {
                UNROLL for (int j = v; j < v + 2; j++)
                    for (int line = 2 * quad; line < 2 + quad; line++) PREFETCH(ahead + j * panel_bytes + 64 * line);
                compressed_step(rows, quad, inputs, weight + v * panel_bytes + at, panel_bytes, table, sum, v);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) store(&sums[r][first + v * PANEL], sum[r][v]);
    }
    /* Add the outliers' products. */
    const Outlier *end = (const Outlier *)weight + header->outlier_count;
    for (const Outlier *outlier = (const Outlier *)weight; outlier < end; outlier++) {
        float value = bf16_to_fp32(outlier->bits + (uvec){0}, 0)[0];
        UNROLL for (int r = 0; r < rows; r++) sums[r][outlier->output] += x[outlier->input * rows + r] * value;
    }
}

#else
#define gemm_compressed(...) __builtin_trap()
#endif
