/* The interface between Python and the kernels. A job is the struct of one op's arguments. Each list of fields here
 * generates a struct, and a description of it that jobs.py reads at import. Every field is eight bytes wide.
 */
#ifndef DRAFTWIRE_JOBS_H
#define DRAFTWIRE_JOBS_H

#include <stdint.h>

/* ggml's types, and BF16_COMPRESSED (see kernels.h). Repacking needs the quantised weight types to come last. */
#define FORMATS(F) \
    F(F32) F(F16) F(BF16) F(I16) F(I8) F(BF16_COMPRESSED) F(Q4_0) F(Q4_1) F(Q5_0) F(Q5_1) F(Q8_0) \
    F(Q2_K) F(Q3_K) F(Q4_K) F(Q5_K) F(Q6_K) F(IQ4_NL) F(IQ4_XS) F(MXFP4)

/* The layout of repacked quantised weights. runtime/weights/layouts.py defines the fields. */
#define Layout_FIELDS(F) \
    F(int64_t, bits) F(int64_t, centre) F(int64_t, group) F(int64_t, span) \
    F(int64_t, nested) F(int64_t, minimums) F(int64_t, wide) F(int64_t, fp4) \
    F(const int8_t *, table) /* or NULL */ \
    F(int64_t, minimums_at) F(int64_t, scales_at) F(int64_t, minimum_scales_at) F(int64_t, codes_at) \
    F(int64_t, chunk_bytes)

/* A packed matrix, or one for each expert. Floats are [panels, inputs, PANEL]; bf16 is [panels, inputs / 2, PANEL,
 * 2]. */
#define Weight_FIELDS(F) \
    F(char *, data) \
    F(int64_t, format) \
    F(const Layout *, layout) /* NULL for floats */ \
    F(int64_t, inputs) F(int64_t, outputs) \
    F(int64_t, group_bytes) /* bytes for each GROUP outputs */

/* Repack stored rows into a weight that starts as zeros. Float rows are quantised if the weight is. */
#define Repack_FIELDS(F) \
    F(const char *, source) /* [rows, row_bytes] */ \
    F(int64_t, format) F(int64_t, rows) F(int64_t, row_bytes) \
    F(const Weight *, weight) \
    F(int64_t, first)       /* the output that the first row becomes */ \
    F(int64_t *, inexact_flag)   /* set if the wide layout cannot hold a row exactly */

/* Pack one group of bf16 rows as BF16_COMPRESSED. */
#define CompressBf16_FIELDS(F) \
    F(const uint16_t *, source) /* [GROUP, padded_k] */ \
    F(char *, group)            /* the result; unusable if its outlier_count is above MAX_OUTLIERS */ \
    F(int64_t, padded_k)

/* out = x @ weight^T + bias + residual */
#define Linear_FIELDS(F) \
    F(const float *, x)        /* [rows / rows_per_input, inputs] */ \
    F(const Weight *, weight) \
    F(const float *, bias)     /* [experts, outputs], with rows `stride` apart, or NULL */ \
    F(const float *, residual) /* like out, or NULL */ \
    F(float *, out)            /* [rows, outputs], with rows `stride` apart */ \
    F(int64_t, rows) F(int64_t, stride) \
    F(const int32_t *, expert_ids) /* [rows]: the expert that each row uses, or NULL for a single matrix */ \
    F(int64_t, experts) \
    F(int64_t, rows_per_input)         /* consecutive rows of out that read the same row of x */

/* out = weight[tokens], dequantised (ggml's get_rows) */
#define Embed_FIELDS(F) \
    F(const Weight *, weight) \
    F(const int64_t *, tokens) \
    F(float *, out) /* [rows, inputs] */ \
    F(int64_t, rows)

/* Choose each token's top_k experts and their softmax weights. */
#define Route_FIELDS(F) \
    F(const float *, scores) /* [rows, experts] */ \
    F(const float *, scales) /* [experts] or NULL */ \
    F(int32_t *, expert_ids)     /* [rows, top_k], ascending */ \
    F(float *, expert_weights)       /* [rows, top_k] */ \
    F(int64_t, rows) F(int64_t, experts) F(int64_t, top_k) F(int64_t, normalised)

/* out = residual + the weighted sum of each token's expert outputs */
#define Combine_FIELDS(F) \
    F(const float *, x)        /* [rows, top_k, width] */ \
    F(const float *, expert_weights)   /* [rows, top_k] */ \
    F(const float *, residual) /* [rows, width] or NULL */ \
    F(float *, out) \
    F(int64_t, rows) F(int64_t, top_k) F(int64_t, width)

/* out = (rms_norm(x) * weight + residual) * scale */
#define Norm_FIELDS(F) \
    F(const float *, x)        /* [rows, num_norms, width] */ \
    F(const float *, weight)   /* [width] */ \
    F(const float *, residual) /* like x, or NULL */ \
    F(float *, out) \
    F(int64_t, rows) F(int64_t, num_norms) F(int64_t, width) F(double, eps) F(double, scale)

#define ACTIVATIONS(A) A(SILU) A(GELU) A(SIGMOID) A(CLAMPED_SWIGLU)

/* out = activation(gates) * values */
#define Gated_FIELDS(F) \
    F(const float *, gates)  /* [rows, width], or [rows, 1] with `broadcast_gate` */ \
    F(const float *, values) /* [rows, width] */ \
    F(float *, out) \
    F(int64_t, rows) F(int64_t, width) F(int64_t, gate_stride) F(int64_t, value_stride) \
    F(int64_t, broadcast_gate) F(int64_t, activation)

#define SoftCap_FIELDS(F) F(const float *, x) F(float *, out) F(int64_t, rows) F(int64_t, width) F(double, cap)

#define LogSumExp_FIELDS(F) F(const float *, x) F(float *, out) F(int64_t, rows) F(int64_t, width)

/* The new tokens of one row. */
#define Span_FIELDS(F) \
    F(int64_t, first) F(int64_t, count) /* where they lie in the pass */ \
    F(int64_t, position)                /* of the first one */ \
    F(int64_t, start)                   /* the position at which the first of the row's pages starts */ \
    F(int64_t, pages)                   /* where the row's pages start in the page table */

/* The attention inputs that change from pass to pass. A recorded job points at one, which is refilled before a
 * replay. */
#define PagedBatch_FIELDS(F) \
    F(const float *, rotary) /* [tokens, rotary_rows, rotary_pairs]: see AttentionBatch */ \
    F(char *const *, pages)  /* each [layers, kv_heads, 2, ...]: keys and values */ \
    F(const Span *, spans) \
    F(int64_t, span_count)

#define Attention_FIELDS(F) \
    F(const PagedBatch *, batch) \
    F(float *, qkv) /* [tokens, heads + 2 * kv_heads, head_dim], or only queries without `stores_kv`; overwritten */ \
    F(float *, out) /* [tokens, heads, head_dim] */ \
    F(const float *, q_norm) F(const float *, k_norm) /* [head_dim] or NULL */ \
    F(const float *, sinks) /* [heads] or NULL */ \
    F(int64_t, heads) F(int64_t, kv_heads) F(int64_t, head_dim) \
    F(int64_t, rotary_pairs) /* pairs of columns that RoPE rotates */ \
    F(int64_t, rotary_rows) \
    F(int64_t, layer) F(int64_t, window) F(int64_t, format) F(int64_t, stores_kv) F(int64_t, value_norm) \
    F(double, scale) F(double, soft_cap) F(double, eps)

/* One row's DeltaNet state and inputs. runtime/cache/recurrent.py defines the fields. */
#define RecurrentRow_FIELDS(F) \
    F(const float *, state) F(const float *, past) F(float *, settled) F(float *, kept) \
    F(int64_t, past_count) F(int64_t, first) F(int64_t, count) F(int64_t, settle)

#define RecurrentBatch_FIELDS(F) F(const RecurrentRow *, rows) F(int64_t, row_count) F(int64_t, layers)

#define DeltaNet_FIELDS(F) \
    F(const RecurrentBatch *, batch) \
    F(const float *, x) /* [tokens, q | k | v | beta logits | time steps] */ \
    F(float *, out)     /* [tokens, value_heads, value_dim] */ \
    F(const float *, convolution) /* [kernel, channels] */ \
    F(const float *, rate) F(const float *, bias) /* [value_heads] */ \
    F(int64_t, key_heads) F(int64_t, value_heads) F(int64_t, key_dim) F(int64_t, value_dim) \
    F(int64_t, kernel) F(int64_t, layer) \
    F(int64_t, tiled) /* value head h uses key head h % key_heads, and not h / (value_heads / key_heads) */

/* The sampling parameters of one position. */
#define SampleRequest_FIELDS(F) \
    F(double, temperature) F(double, top_p) F(double, min_p) F(int64_t, top_k) \
    F(uint64_t, seed) F(uint64_t, position) \
    F(int64_t, banned) F(int64_t, also_banned) /* columns, or -1 */

#define Sample_FIELDS(F) \
    F(const float *, logits) /* [rows, width] */ \
    F(const SampleRequest *, sample_requests)   /* [rows] */ \
    F(const int64_t *, ids)  /* the token id of each column, ascending, or NULL if they are the same */ \
    F(int64_t *, tokens)     /* [rows]; -1 where the largest logit is not finite */ \
    F(float *, confidences)  /* [rows] */ \
    F(int64_t, rows) F(int64_t, width)

#define STRUCTS(S) \
    S(Layout) S(Weight) S(Repack) S(CompressBf16) S(Linear) S(Embed) S(Route) S(Combine) S(Norm) S(Gated) S(SoftCap) \
    S(LogSumExp) S(Span) S(PagedBatch) S(Attention) S(RecurrentRow) S(RecurrentBatch) S(DeltaNet) \
    S(SampleRequest) S(Sample)

/* Each op, and the struct of its job. */
#define OPS(O) \
    O(repack, Repack) O(compress_bf16, CompressBf16) O(embed, Embed) O(linear, Linear) O(route, Route) \
    O(combine, Combine) O(norm, Norm) O(gated, Gated) O(soft_cap, SoftCap) O(logsumexp, LogSumExp) \
    O(attention, Attention) O(delta_net, DeltaNet) O(sample, Sample)

#define ENUMERATE(name) name,
enum { FORMATS(ENUMERATE) };
enum { ACTIVATIONS(ENUMERATE) };

#define DECLARE_FIELD(type, name) type name;
#define DECLARE_STRUCT(name) typedef struct { name##_FIELDS(DECLARE_FIELD) } name;
STRUCTS(DECLARE_STRUCT)

#endif
