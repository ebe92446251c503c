/* Compiles the kernels for one SIMD level: the NAME, TARGET and LANES of the file that includes this.
 * A level with DOT_PRODUCTS has only the quantised kernels, and takes the rest from the level below it.
 */
#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define PRAGMA_OF(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_OF(text)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../simd.h"

#include "../linear/gemm_quant.h"

#include "../attention/gemm_int16.h"

#if !DOT_PRODUCTS
#include "../rowwise.h"

#include "../attention/attention.h"
#include "../delta_net.h"
#include "../linear/experts.h"
#include "../linear/linear.h"
#include "../sample.h"

#define LIST_KERNEL(op, Job) op,
const Kernels NAME(kernels) = {OPS(LIST_KERNEL)};
#endif

const QuantKernels NAME(quant) = {quant_tile_rows, quantize_row_q8, gemm_quant, gemm_int16};

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
