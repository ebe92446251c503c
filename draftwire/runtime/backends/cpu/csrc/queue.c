/* Which levels this CPU runs, and running calls on one of them. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;
extern const IntegerKernels portable_integers, neon_dot_integers, avx2_integers, avx2_vnni_integers, avx512_integers,
    avx512_vnni_integers;

int supported_levels(Level found[MAX_LEVELS]) {
    Level *next = found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        unsigned features = 0, unused;
        __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
        if (__builtin_cpu_supports("avx512bw")) {
            if (__builtin_cpu_supports("avx512vnni")) *next++ = (Level){"avx512-vnni", &avx512_kernels, &avx512_vnni_integers};
            *next++ = (Level){"avx512", &avx512_kernels, &avx512_integers};
        }
        if (features & bit_AVXVNNI) *next++ = (Level){"avx2-vnni", &avx2_kernels, &avx2_vnni_integers};
        *next++ = (Level){"avx2", &avx2_kernels, &avx2_integers};
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = (Level){"neon-dot", &portable_kernels, &neon_dot_integers};
#elif defined(__ARM_FEATURE_DOTPROD)
    *next++ = (Level){"neon-dot", &portable_kernels, &neon_dot_integers};
#endif
    *next++ = (Level){"portable", &portable_kernels, &portable_integers};
    return next - found;
}

#define NUMBER(op, Job) OP_##op,
enum { OPS(NUMBER) };

#define CASE(op, Job)                                                      \
    case OP_##op: {                                                        \
        struct { int64_t number; Job job; } call;                          \
        if (bytes < sizeof call) return BAD_CALL;                          \
        memcpy(&call, calls, sizeof call);                                 \
        if (!queue->level.kernels->op(queue, &call.job)) return NO_MEMORY; \
        calls += sizeof call, bytes -= sizeof call;                        \
        break;                                                             \
    }

Outcome run_calls(const Queue *queue, const char *calls, size_t bytes) {
    while (bytes) {
        int64_t number = -1;
        if (bytes >= sizeof number) memcpy(&number, calls, sizeof number);
        switch (number) {
            OPS(CASE)
        default: return BAD_CALL;
        }
    }
    return DONE;
}
