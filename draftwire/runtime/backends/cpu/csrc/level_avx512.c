#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx2,fma,f16c")
#endif

#define LANES 16
#include "level.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Level level_avx512 = LEVEL("avx512");
#endif
