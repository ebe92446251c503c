#define NAME(table) portable_##table
#define LANES 4
#define DOT_PRODUCTS 0
#include "level.h"
