#if defined(__x86_64__)
#define NAME(table) avx512_##table
#define TARGET "avx512f,avx512bw,avx2,fma,f16c"
#define LANES 16
#define DOT_PRODUCTS 0
#include "level.h"
#endif
