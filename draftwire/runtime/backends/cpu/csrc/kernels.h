/* What the kernels share, and the tables that each SIMD level fills in.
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

#define PANEL 16       /* outputs that lie side by side in a packed weight */
#define GROUP 64       /* outputs per task; packed weights are padded to it */
#define BLOCK 32       /* inputs that are rounded to bytes together, against quantised weights */
#define PAGE_TOKENS 32 /* tokens per KV page; a page's head width is padded to it too */

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

/* Into the second-level cache, which can have more reads in flight than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define PREFETCH_BYTES 2048

/* DENSE is bf16 in 12 bits, without loss. A weight keeps its low byte, and four bits name its high
 * byte (the sign and most of the exponent) in its group's table. The rare weight whose high byte is
 * not there is stored as zero and listed. A group is this header, its panels, and then the list. */
typedef struct {
    uint8_t table[16];
    int64_t stray_count;
    char padding[40];
} DenseHeader;

typedef struct {
    uint32_t input;
    uint16_t output, bits;
} Stray;

/* A panel is a run of blocks, one for every 8 inputs: 64 bytes of codes, then two times 64 low bytes.
 * Within 64 bytes the order is [4 outputs at a time, pair of inputs, output, input of the pair]. */
#define DENSE_INPUTS 8
#define DENSE_BLOCK 192
#define DENSE_STRAYS(depth) ((depth) / 4 + 32) /* the room in a group's list */
#define DENSE_GROUP_BYTES(depth) (64 + (depth) * GROUP * 3 / 2 + (DENSE_STRAYS(depth) * 8 + 63) / 64 * 64)

/* `BLOCK` inputs of one row, as bytes. The last two fields have an entry for each group of the weights' layout. */
typedef struct {
    int8_t codes[BLOCK];
    float step;
    float sums[2];     /* of the inputs, as they were rounded */
    int32_t biases[2]; /* what an integer sum starts from, so that the weights' codes count as centred */
} InputBlock;

/* Some rows of x against a group of outputs of a quantised weight, over all inputs. */
typedef struct {
    const InputBlock *x; /* [blocks, rows] */
    const char *weight;
    const Layout *layout;
    int64_t blocks, panel_bytes;
    int64_t tile, tiles; /* that go through this group in turn */
    float *sums;         /* [rows, GROUP] */
} Sweep;

/* The kernels for quantised weights, which come in more levels than the rest. */
typedef struct {
    int64_t tile_rows;
    void (*round_inputs)(const Layout *, const float *x, int64_t inputs, InputBlock *to, int64_t stride);
    void (*sweep)(const Sweep *, int64_t rows);
} IntegerKernels;

typedef struct Kernels Kernels;

typedef struct {
    const char *name;
    const Kernels *kernels;
    const IntegerKernels *integers;
} Level;

typedef struct {
    Level level;
    Pool *pool;
} Queue;

/* Each returns false if it ran out of memory. */
#define DECLARE_KERNEL(op, Job) bool (*op)(const Queue *, const Job *);
struct Kernels {
    OPS(DECLARE_KERNEL)
};

/* These are the same at every level. */
bool repack(const Queue *, const Repack *);
bool condense(const Queue *, const Condense *);
bool embed(const Queue *, const Embed *);

/* Fills `found` with the levels that this CPU runs, best first, and returns their count. */
#define MAX_LEVELS 5
int supported_levels(Level found[MAX_LEVELS]);

/* A call is an op's number and then its job. They run in order, up to the first that fails. */
typedef enum { DONE, BAD_CALL, NO_MEMORY } Outcome;
Outcome run_calls(const Queue *, const char *calls, size_t bytes);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t format_bytes(int64_t format) { return format == F32 ? 4 : 2; }

static inline uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
static inline float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

static inline uint16_t to_f16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, magnitude = bits_of(x) & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7e00;
    if (magnitude >= 0x477ff000) return sign | 0x7c00;
    if (magnitude < 0x38800000) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

static inline uint16_t to_bf16(float x) {
    return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

static inline float from_f16(uint16_t bits) {
    uint32_t magnitude = (bits & 0x7fff) << 13;
    uint32_t finite = bits_of(float_of(magnitude) * 0x1p112f); /* moves the exponent's bias; exact for subnormals */
    return float_of(finite | (magnitude >= 0x0f800000 ? 0x7f800000 : 0) | (uint32_t)(bits & 0x8000) << 16);
}

static inline float float_at(int64_t format, const char *array, int64_t index) {
    uint32_t bits = 0;
    memcpy(&bits, array + index * format_bytes(format), format_bytes(format));
    return format == F16 ? from_f16(bits) : float_of(format == BF16 ? bits << 16 : bits);
}

/* The integer nearest to x, which must be small. */
static inline int32_t nearest(float x) { return (int32_t)(bits_of(x + 0x1.8p23f) - bits_of(0x1.8p23f)); }

#endif
