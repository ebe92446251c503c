/* All the kernels, compiled for the LANES and the target of the file that includes this. */

#include "simd.h"

#include "rowwise.h"

#include "attention.h"
#include "linear.h"
#include "sample.h"

#define LEVEL(name) {name, linear, norm, gated_silu, logsumexp, attention, sample}
