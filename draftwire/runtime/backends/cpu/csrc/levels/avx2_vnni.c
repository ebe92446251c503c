#if defined(__x86_64__)
#define NAME(table) avx2_vnni_##table
#define TARGET "avxvnni,avx2,fma,f16c"
#define LANES 8
#define DOT_PRODUCTS 1
#include "level.h"
#endif
