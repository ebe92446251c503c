/* The jobs that Python hands to the kernels, and the table that each SIMD level fills in.
 *
 * Every output element is reduced in one fixed order by one thread, so its bits depend on neither
 * the other rows of the pass nor the thread count. Build with -ffp-contract=off: a multiply and an
 * add fuse only where the source says so.
 */
#ifndef DRAFTWIRE_KERNELS_H
#define DRAFTWIRE_KERNELS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "pool.h"

enum { F32, F16, BF16, INT8, DENSE }; /* element formats; native_ops.py has the same numbers */

#define PANEL 16       /* outputs that lie side by side in a packed weight */
#define GROUP 64       /* outputs per task; packed weights are padded to it */
#define PAGE_TOKENS 32 /* tokens per KV page; a page's head width is padded to it too */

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

typedef struct {
    const uint16_t *weights; /* [GROUP, depth] */
    char *group;             /* its stray_count exceeds the room if the weights do not suit the format */
    int64_t depth;
} Condense;

typedef struct {
    const float *x;        /* [rows, inputs] */
    const char *weight;    /* [panels, inputs, PANEL]; bf16 and int8 are [panels, inputs / 2, PANEL, 2] */
    const float *scale;    /* [outputs], for int8 */
    const float *bias;     /* [outputs] or NULL */
    const float *residual; /* [rows, outputs] or NULL */
    float *out;            /* [rows, outputs] */
    int64_t rows, inputs, outputs, format;
} Linear;

typedef struct {
    const float *x, *weight; /* [rows, width], [width] */
    float *out;
    int64_t rows, width;
    double eps;
} Norm;

/* An op on each row of x alone. */
typedef struct {
    const float *x;
    float *out;
    int64_t rows, width;
} Rowwise;

/* The new tokens of one row. */
typedef struct {
    int64_t first, count; /* where they lie in the pass */
    int64_t position;     /* of the first one in its row */
    int64_t pages;        /* where the row's pages start in the page table */
} Span;

typedef struct {
    const float *rotary; /* [tokens, 2, head_dim / 2]: cosines, sines */
    char *const *pages;  /* each [layers, kv_heads, 2, ...]: keys [width, tokens], values [tokens, width] */
    const Span *spans;
    int64_t span_count;           /* the fields so far change from pass to pass */
    float *qkv;                   /* [tokens, heads + 2 * kv_heads, head_dim]; overwritten */
    float *out;                   /* [tokens, heads, head_dim] */
    const float *q_norm, *k_norm; /* [head_dim] or NULL */
    int64_t heads, kv_heads, head_dim, layer, window, format;
    double eps;
} Attention;

/* How to pick at one position. */
typedef struct {
    double temperature, top_p, min_p;
    int64_t top_k;
    uint64_t seed, position;
    int64_t banned[2]; /* columns, or -1 */
} Pick;

typedef struct {
    const float *logits; /* [rows, width] */
    const Pick *picks;   /* [rows] */
    const int64_t *ids;  /* the token id of each column, ascending, or NULL if they are the same */
    int64_t *tokens;     /* [rows]; -1 where the logits allow no pick */
    float *confidences;  /* [rows] */
    int64_t rows, width;
} Sample;

/* Each returns false if it ran out of memory. */
typedef struct {
    const char *name;
    bool (*linear)(Pool *, const Linear *);
    bool (*norm)(Pool *, const Norm *);
    bool (*gated_silu)(Pool *, const Rowwise *);
    bool (*logsumexp)(Pool *, const Rowwise *);
    bool (*attention)(Pool *, const Attention *);
    bool (*sample)(Pool *, const Sample *);
} Level;

void condense(const Condense *job);

extern const Level level_portable, level_avx2, level_avx512;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t format_bytes(int64_t format) { return format == F32 ? 4 : format == INT8 ? 1 : 2; }

#endif
