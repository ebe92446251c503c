/* Definitions that all kernels share, and the tables of kernels that each SIMD level fills in.
 *
 * Every output element is reduced in one fixed order by one thread, so its bits depend on neither
 * the other rows of the pass nor the thread count. Build with -ffp-contract=off: a multiply and an
 * add fuse only where the source says so.
 */
#ifndef DRAFTWIRE_KERNELS_H
#define DRAFTWIRE_KERNELS_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "jobs.h"
#include "pool.h"

#define PANEL 16       /* outputs that are interleaved in a packed weight */
#define GROUP 64       /* outputs per task; packed weights are padded to it */
#define BLOCK 32       /* activations that are quantised to int8 with one scale (ggml's QK8_0) */
#define PAGE_TOKENS 32 /* tokens per KV page; a page's head width is padded to it too */

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

/* Prefetch into L2, which can have more reads in flight than L1. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define PREFETCH_BYTES 2048

/* BF16_COMPRESSED holds bf16 in 12 bits, losslessly. A weight keeps its low byte, and four bits index its high byte
 * (the sign and most of the exponent) in its group's table. An outlier, whose high byte is not in the table, is
 * stored as zero and listed separately. A group is this header, its panels, and then the list of outliers. */
typedef struct {
    uint8_t table[16];
    int64_t outlier_count;
    char padding[40];
} CompressedHeader;

typedef struct {
    uint32_t input;
    uint16_t output, bits;
} Outlier;

/* A compressed panel has a block for every 8 inputs: 64 bytes of table indices, then two times 64 low bytes.
 * Within 64 bytes the order is [4 outputs at a time, pair of inputs, output, input of the pair]. */
#define COMPRESSED_INPUTS 8
#define COMPRESSED_BYTES 192
#define MAX_OUTLIERS(padded_k) ((padded_k) / 4 + 32) /* the capacity of a group's list */
#define COMPRESSED_GROUP_BYTES(padded_k) (64 + (padded_k) * GROUP * 3 / 2 + (MAX_OUTLIERS(padded_k) * 8 + 63) / 64 * 64)

/* BLOCK activations of one row as int8, like ggml's block_q8_1. The arrays have an entry for each sub-block of
 * weights. */
typedef struct {
    int8_t qs[BLOCK];
    float d; /* activation = d * qs */
    float sums[2];     /* d * sum(qs), which multiplies the weights' minimum */
    int32_t biases[2]; /* -zero_point * sum(qs): an integer dot product starts here, which centres the weights */
} BlockQ8;

/* The arguments of sums[rows, GROUP] = x @ weight^T, for one tile of rows and one group of a quantised weight. */
typedef struct {
    const BlockQ8 *x; /* [blocks, rows] */
    const char *weight;
    const Layout *layout;
    int64_t blocks, panel_bytes;
    int64_t tile, tiles; /* this tile's index, and how many tiles use this group; they divide the prefetching */
    float *sums;         /* [rows, GROUP] */
} GemmArgs;

/* The arguments of sums[queries, PAGE_TOKENS] = factors[queries, page_count * 2 * pairs] @ matrix, in integers. Each
 * page holds [pairs, PAGE_TOKENS, 2] of the matrix, from byte `offset` on. */
#define MAX_STEP_QUERIES 8
typedef struct {
    float *sums;
    const int16_t *factors;
    const char *const *pages, *const *next_pages; /* one part of the same place in `next_pages` is prefetched */
    int64_t page_count, offset, pairs, sum_stride, factor_stride, prefetch_part, prefetch_parts;
} Int16GemmArgs;

/* The integer kernels. They have more SIMD levels than the other kernels. */
#define MAX_TILE_ROWS 64
typedef struct {
    int64_t (*tile_rows)(const Layout *, int64_t rows); /* the most rows in a tile of a pass of `rows` */
    void (*quantize_row_q8)(const Layout *, const float *x, int64_t inputs, BlockQ8 *to, int64_t stride);
    void (*gemm)(const GemmArgs *, int64_t rows);
    void (*gemm_int16)(const Int16GemmArgs *, int64_t format, int64_t queries);
} QuantKernels;

typedef struct Kernels Kernels;

typedef struct {
    const char *name;
    const Kernels *kernels;
    const QuantKernels *quant;
} Level;

typedef struct {
    Level level;
    Pool *pool;
} Runner;

/* One kernel for each op. It returns false if it ran out of memory. */
#define DECLARE_KERNEL(op, Job) bool (*op)(const Runner *, const Job *);
struct Kernels {
    OPS(DECLARE_KERNEL)
};

/* These kernels are the same at every SIMD level. */
bool repack(const Runner *, const Repack *);
bool compress_bf16(const Runner *, const CompressBf16 *);
bool embed(const Runner *, const Embed *);

/* Fill `found` with the SIMD levels that this CPU supports, best first, and return their count. */
#define MAX_LEVELS 5
int supported_levels(Level found[MAX_LEVELS]);

/* Run the calls in order, up to the first that fails. A call is an op's number followed by its job. */
typedef enum { DONE, BAD_CALL, NO_MEMORY } Status;
Status run_calls(const Runner *, const char *calls, size_t bytes);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t format_bytes(int64_t format) { return format == F32 ? 4 : format == I8 ? 1 : 2; }

static inline uint32_t fp32_to_bits(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
static inline float fp32_from_bits(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

static inline uint16_t fp32_to_fp16(float x) {
    /* Round to nearest even. The cases are NaN, overflow, subnormal and normal. */
    uint32_t sign = fp32_to_bits(x) >> 16 & 0x8000, magnitude = fp32_to_bits(x) & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7e00;
    if (magnitude >= 0x477ff000) return sign | 0x7c00;
    if (magnitude < 0x38800000) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

static inline uint16_t fp32_to_bf16(float x) {
    return x != x ? 0x7fc0 : (fp32_to_bits(x) + 0x7fff + (fp32_to_bits(x) >> 16 & 1)) >> 16;
}

static inline float fp16_to_fp32(uint16_t bits) {
    uint32_t magnitude = (bits & 0x7fff) << 13;
    /* Moves the exponent's bias; exact for subnormals. */
    uint32_t finite = fp32_to_bits(fp32_from_bits(magnitude) * 0x1p112f);
    return fp32_from_bits(finite | (magnitude >= 0x0f800000 ? 0x7f800000 : 0) | (uint32_t)(bits & 0x8000) << 16);
}

/* Return array[index] of an F32, F16 or BF16 array as a float. */
static inline float float_at(int64_t format, const char *array, int64_t index) {
    uint32_t bits = 0;
    memcpy(&bits, array + index * format_bytes(format), format_bytes(format));
    return format == F16 ? fp16_to_fp32(bits) : fp32_from_bits(format == BF16 ? bits << 16 : bits);
}

/* Round x to the nearest integer. |x| must be below 2^22. */
static inline int32_t nearest_int(float x) { return (int32_t)(fp32_to_bits(x + 0x1.8p23f) - fp32_to_bits(0x1.8p23f)); }

#endif
