/* The micro-kernel of attention over a cache of integers. Its sums are exact, so every level gives the same bits. */

#define INTEGER_STEP_QUERIES (LANES == 16 ? MAX_STEP_QUERIES : 6)

/* Each lane adds the products of two pairs of int16. */
INLINE uvec dot_16_bit(uvec sum, uvec a, uvec b) {
#if LANES == 16 && DOT_PRODUCTS
    return X86(dpwssd_epi32, R sum, R a, R b);
#elif LANES == 8 && DOT_PRODUCTS
    return X86(dpwssd_avx_epi32, R sum, R a, R b);
#elif LANES > 4
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(X86(madd_epi16, R a, R b))); /* in C, GCC copies each sum */
    return sum;
#elif defined(__aarch64__)
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sum + (uvec)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
    return sum + (uvec)(((ivec)(a << 16) >> 16) * ((ivec)(b << 16) >> 16)) + (uvec)(((ivec)a >> 16) * ((ivec)b >> 16));
#endif
}

/* Load LANES pairs of I16 or I8 as int16. */
INLINE uvec load_pairs(const int format, const char *from) {
    if (format == I16) return (uvec)load(from);
#if LANES == 16
    return X86(cvtepi8_epi16, _mm256_loadu_si256((const void *)from));
#elif LANES == 8
    return X86(cvtepi8_epi16, _mm_loadu_si128((const void *)from));
#else
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, from, sizeof bytes);
    return (uvec)__builtin_convertvector(bytes, svec);
#endif
}

/* Compute the sums two vectors of columns at a time, in registers. `format` and `queries` are constants. */
INLINE void gemm_int16_impl(const int format, const int queries, const Int16GemmArgs *args) {
    const int64_t vector_bytes = 2 * LANES * format_bytes(format), row_bytes = 2 * PAGE_TOKENS * format_bytes(format);
    const int64_t prefetch_step = ceil_div(2 * vector_bytes, args->prefetch_parts), pairs = args->pairs;
    _Pragma("GCC unroll 1") for (int column = 0; column < PAGE_TOKENS / LANES; column += 2) {
        uvec sums[INTEGER_STEP_QUERIES][2] = {0};
        const int16_t *factors = args->factors;
        for (int64_t page = 0; page < args->page_count; page++) {
            const char *row = args->pages[page] + args->offset + column * vector_bytes;
            const char *next = args->next_pages[page] + args->offset + column / 2 * pairs * prefetch_step;
            next += args->prefetch_part * pairs * row_bytes / args->prefetch_parts;
            _Pragma("GCC unroll 2")
            for (int64_t i = 0; i < pairs; i++, row += row_bytes, factors += 2, next += prefetch_step) {
                PREFETCH(next);
                if (2 * vector_bytes > 64) PREFETCH(next + prefetch_step / 2);
                const uvec left = load_pairs(format, row), right = load_pairs(format, row + vector_bytes);
                UNROLL for (int q = 0; q < queries; q++) {
                    const uvec factor = broadcast(factors + q * args->factor_stride);
                    sums[q][0] = dot_16_bit(sums[q][0], left, factor);
                    sums[q][1] = dot_16_bit(sums[q][1], right, factor);
                }
            }
        }
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < 2; v++)
            store(args->sums + q * args->sum_stride + (column + v) * LANES,
                  __builtin_convertvector((ivec)sums[q][v], vec));
    }
}

/* Dispatch to the micro-kernel for this format and number of queries. */
static void gemm_int16(const Int16GemmArgs *args, int64_t format, int64_t queries) {
#define COUNT(n)                                          \
    if (n <= INTEGER_STEP_QUERIES && queries == n) {      \
        if (format == I16) gemm_int16_impl(I16, n, args); \
        else gemm_int16_impl(I8, n, args);                \
    }
    COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6) COUNT(7) COUNT(8)
#undef COUNT
}
