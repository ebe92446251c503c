/* Integer dot products. Each lane adds four weights' codes times the same four inputs to its sum.
 *
 *   dot_small   codes of up to 6 bits. Where PAIRED, a lane keeps two 16-bit sums, which may wrap around on the
 *               way but must fit at the end, and `dot_total` adds them.
 *   dot_bytes   codes of 8 bits, as `signed_codes` makes them, less BYTE_CENTRE.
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
/* Fixes the order of the additions, which the compiler would regroup until the sums spill to the stack. */
#define PIN(sum) __asm__("" : "+v"(sum))
INLINE uvec look_up(uvec table, uvec codes) { return X86(shuffle_epi8, R table, R codes); }
#elif defined(__aarch64__)
#define PIN(sum) __asm__("" : "+w"(sum))
INLINE uvec look_up(uvec table, uvec codes) { return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
#else
#define PIN(sum) (void)0
INLINE uvec look_up(uvec table, uvec codes) {
    uvec values;
    for (int i = 0; i < 16; i++) ((uint8_t *)&values)[i] = ((uint8_t *)&table)[((uint8_t *)&codes)[i]];
    return values;
}
#endif

#if LANES > 4 && !DOT_PRODUCTS
#define PAIRED 1
#define BYTE_CENTRE 0
INLINE uvec dot_small(uvec sum, uvec codes, uvec x) { return (uvec)((svec)sum + (svec)X86(maddubs_epi16, R codes, R x)); }
INLINE uvec dot_total(uvec sum) { return X86(madd_epi16, R sum, R((svec){0} + 1)); }

/* The instruction wants one side unsigned, and would saturate on 255: so the weights' signs move to the inputs. */
INLINE uvec dot_bytes(uvec sum, uvec codes, uvec x) {
#if LANES == 16
    x = X86(mask_sub_epi8, R x, _mm512_movepi8_mask(R codes), R(uvec){0}, R x);
#else
    x = X86(sign_epi8, R x, R codes);
#endif
    return sum + dot_total(X86(maddubs_epi16, R X86(abs_epi8, R codes), R x));
}
#else
#define PAIRED 0
#define BYTE_CENTRE (LANES > 4 ? 128 : 0)
INLINE uvec dot_small(uvec sum, uvec codes, uvec x) {
#if LANES == 16
    return X86(dpbusd_epi32, R sum, R codes, R x);
#elif LANES == 8
    return X86(dpbusd_avx_epi32, R sum, R codes, R x);
#elif DOT_PRODUCTS
    return (uvec)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#else
    svec even = ((svec)(codes << 8) >> 8) * ((svec)(x << 8) >> 8), odd = ((svec)codes >> 8) * ((svec)x >> 8);
    return sum + (uvec)(((ivec)((uvec)(even + odd) << 16) >> 16) + ((ivec)(even + odd) >> 16));
#endif
}
INLINE uvec dot_total(uvec sum) { return sum; }
INLINE uvec dot_bytes(uvec sum, uvec codes, uvec x) { return dot_small(sum, codes, x); }
#endif

/* From codes that are stored with 128 added. */
INLINE uvec signed_codes(uvec stored) { return BYTE_CENTRE ? stored : stored ^ 0x80808080; }
