/* Detects the SIMD levels that this CPU supports, and dispatches calls to one level's kernels. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;
extern const QuantKernels portable_quant, neon_dot_quant, avx2_quant, avx2_vnni_quant, avx512_quant,
    avx512_vnni_quant;

int supported_levels(Level found[MAX_LEVELS]) {
    Level *next = found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        unsigned features = 0, unused;
        __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
        if (__builtin_cpu_supports("avx512bw")) {
            if (__builtin_cpu_supports("avx512vnni"))
                *next++ = (Level){"avx512-vnni", &avx512_kernels, &avx512_vnni_quant};
            *next++ = (Level){"avx512", &avx512_kernels, &avx512_quant};
        }
        if (features & bit_AVXVNNI) *next++ = (Level){"avx2-vnni", &avx2_kernels, &avx2_vnni_quant};
        *next++ = (Level){"avx2", &avx2_kernels, &avx2_quant};
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = (Level){"neon-dot", &portable_kernels, &neon_dot_quant};
#elif defined(__ARM_FEATURE_DOTPROD)
    *next++ = (Level){"neon-dot", &portable_kernels, &neon_dot_quant};
#endif
    *next++ = (Level){"portable", &portable_kernels, &portable_quant};
    return next - found;
}

#define NUMBER(op, Job) OP_##op,
enum { OPS(NUMBER) };

#define CASE(op, Job)                                                        \
    case OP_##op: {                                                          \
        struct { int64_t number; Job job; } call;                            \
        if (bytes < sizeof call) return BAD_CALL;                            \
        memcpy(&call, calls, sizeof call);                                   \
        if (!runner->level.kernels->op(runner, &call.job)) return NO_MEMORY; \
        calls += sizeof call, bytes -= sizeof call;                          \
        break;                                                               \
    }

Status run_calls(const Runner *runner, const char *calls, size_t bytes) {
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
