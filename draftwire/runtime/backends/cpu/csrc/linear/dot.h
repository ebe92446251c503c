/* Integer dot products, as VNNI computes them: each lane adds four quantised weights times four int8 activations.
 *
 *   dot_low_bit   weights of up to 6 bits. With INT16_SUMS a lane keeps two 16-bit sums, which may wrap around on
 *                 the way but must fit at the end, and `dot_total` adds them.
 *   dot_8_bit     weights of 8 bits as `to_dot_operand` returns them, which are too large by Q8_ZERO_POINT.
 */

INLINE uvec broadcast(const void *word) { return (uvec)splat(float_at(F32, word, 0)); }

#if LANES == 16
#define X86(name, ...) (uvec) _mm512_##name(__VA_ARGS__)
#define R (__m512i)
#elif LANES == 8
#define X86(name, ...) (uvec) _mm256_##name(__VA_ARGS__)
#define R (__m256i)
#endif

#if LANES > 4
/* Fixes the order of the additions, which the compiler would otherwise regroup until the sums spill to the stack. */
#define KEEP_ORDER(sum) __asm__("" : "+v"(sum))
INLINE uvec look_up(uvec table, uvec qs) { return X86(shuffle_epi8, R table, R qs); }
#elif defined(__aarch64__)
#define KEEP_ORDER(sum) __asm__("" : "+w"(sum))
INLINE uvec look_up(uvec table, uvec qs) { return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)qs); }
#else
#define KEEP_ORDER(sum) (void)0
INLINE uvec look_up(uvec table, uvec qs) {
    uvec values;
    for (int i = 0; i < 16; i++) ((uint8_t *)&values)[i] = ((uint8_t *)&table)[((uint8_t *)&qs)[i]];
    return values;
}
#endif

#if LANES > 4 && !DOT_PRODUCTS
#define INT16_SUMS 1
#define Q8_ZERO_POINT 0
INLINE uvec dot_low_bit(uvec sum, uvec qs, uvec x) { return (uvec)((svec)sum + (svec)X86(maddubs_epi16, R qs, R x)); }
INLINE uvec dot_total(uvec sum) { return X86(madd_epi16, R sum, R((svec){0} + 1)); }

/* maddubs needs one unsigned operand and would saturate on 255, so move the weights' signs to the activations. */
INLINE uvec dot_8_bit(uvec sum, uvec qs, uvec x) {
#if LANES == 16
    x = X86(mask_sub_epi8, R x, _mm512_movepi8_mask(R qs), R(uvec){0}, R x);
#else
    x = X86(sign_epi8, R x, R qs);
#endif
    return sum + dot_total(X86(maddubs_epi16, R X86(abs_epi8, R qs), R x));
}
#else
#define INT16_SUMS 0
#define Q8_ZERO_POINT (LANES > 4 ? 128 : 0)
INLINE uvec dot_low_bit(uvec sum, uvec qs, uvec x) {
#if LANES == 16
    return X86(dpbusd_epi32, R sum, R qs, R x);
#elif LANES == 8
    return X86(dpbusd_avx_epi32, R sum, R qs, R x);
#elif DOT_PRODUCTS
    return (uvec)vdotq_s32((int32x4_t)sum, (int8x16_t)qs, (int8x16_t)x);
#else
    svec even = ((svec)(qs << 8) >> 8) * ((svec)(x << 8) >> 8), odd = ((svec)qs >> 8) * ((svec)x >> 8);
    return sum + (uvec)(((ivec)((uvec)(even + odd) << 16) >> 16) + ((ivec)(even + odd) >> 16));
#endif
}
INLINE uvec dot_total(uvec sum) { return sum; }
INLINE uvec dot_8_bit(uvec sum, uvec qs, uvec x) { return dot_low_bit(sum, qs, x); }
#endif

/* Convert 8-bit weights, which are stored with 128 added, to what dot_8_bit takes. */
INLINE uvec to_dot_operand(uvec stored) { return Q8_ZERO_POINT ? stored : stored ^ 0x80808080; }
