#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#include "level.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Level level_avx2 = LEVEL("avx2");
#endif
