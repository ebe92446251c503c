#if defined(__aarch64__)
#define NAME(table) neon_dot_##table
#define TARGET "arch=armv8.2-a+dotprod"
#define LANES 4
#define DOT_PRODUCTS 1
#include "level.h"
#endif
