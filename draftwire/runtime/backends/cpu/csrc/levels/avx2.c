#if defined(__x86_64__)
#define NAME(table) avx2_##table
#define TARGET "avx2,fma,f16c"
#define LANES 8
#define DOT_PRODUCTS 0
#include "level.h"
#endif
