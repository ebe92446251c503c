/* Vectors of LANES floats, and the same few functions on them for each instruction set. */

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int16_t svec __attribute__((vector_size(4 * LANES)));

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

#if LANES == 16
INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec load_bf16(const void *p) { return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16); }
INLINE vec load_int8(const void *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(p))); }
#elif LANES == 8
INLINE vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec load_bf16(const void *p) { return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16); }
INLINE vec load_int8(const void *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p))); }
#elif defined(__aarch64__)
INLINE vec madd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE vec load_bf16(const void *p) { return (vec)vshll_n_u16(vld1_u16(p), 16); }
#else
INLINE vec madd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec load_bf16(const void *p) {
    hvec h;
    memcpy(&h, p, sizeof h);
    return (vec)(__builtin_convertvector(h, uvec) << 16);
}
INLINE vec load_f16(const void *p) {
    uvec bits = (uvec)load_bf16(p), magnitude = (bits & 0x7fff0000) >> 3;
    uvec finite = (uvec)((vec)magnitude * 0x1p112f); /* moves the exponent's bias; exact for subnormals */
    return (vec)(finite | ((uvec)(magnitude >= 0x0f800000) & 0x7f800000) | (bits & 0x80000000));
}
#endif

/* Return the larger of each pair, or b if either is NaN. */
INLINE vec v_max(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return blend(a > b, a, b);
#endif
}

#if LANES == 4
INLINE vec load_int8(const void *p) {
    const int8_t *b = p;
    return __builtin_convertvector((ivec){b[0], b[1], b[2], b[3]}, vec);
}
#endif

/* Load elements [index, index + LANES) of an F32, F16 or BF16 array as floats. */
INLINE vec load_as(int format, const char *array, int64_t index) {
    const char *p = array + index * format_bytes(format);
    return format == F32 ? load(p) : format == F16 ? load_f16(p) : load_bf16(p);
}

/* Load min(left, LANES) floats, and set the remaining lanes to `fill`. */
INLINE vec load_partial(const float *from, int64_t left, float fill) {
    if (left >= LANES) return load(from);
    vec v = splat(fill);
    memcpy(&v, from, left * sizeof(float));
    return v;
}

INLINE void store_partial(float *to, int64_t left, vec v) {
    if (left >= LANES) store(to, v);
    else memcpy(to, &v, left * sizeof(float));
}

INLINE float lane_sum(vec v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

/* Return exp(x) within 2 ulp, as 2^n * taylor(r) for x = n ln 2 + r. It is 0 below -87 (subnormal), and keeps NaN. */
INLINE vec v_expf(vec x) {
    ivec underflows = x < -87.0f;
    x = blend(x > 88.0f, splat(88.0f), blend(underflows, splat(0), x));
    vec shifted = madd(x, splat(1.44269504f), splat(0x1.8p23f)); /* rounds x / ln 2 into the low bits */
    vec n = shifted - 0x1.8p23f;
    vec r = madd(n, splat(-0x1.7f7d1cp-20f), madd(n, splat(-0x1.62e4p-1f), x));
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec sum = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) sum = madd(sum, r, splat(taylor[i]));
    return blend(underflows, splat(0), sum * (vec)(((uvec)shifted + 127) << 23));
}
