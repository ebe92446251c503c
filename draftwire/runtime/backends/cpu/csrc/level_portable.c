#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LANES 4
#include "level.h"

const Level level_portable = LEVEL("portable");
