// What Python passes to the kernels. abi.py mirrors these types, field for field.
//
// A program is a list of operations, fixed when a model is loaded. A call runs one over some rows of
// activations. Operations name their inputs and outputs by column, since every row has the same layout.
// Python allocates all memory and checks all sizes and ids first: nothing here fails. The kernels assert what
// they rely on, and the sanitizer build turns those assertions on.
//
// A row of activations belongs to one token, and has three regions of floats:
//
//     | residual stream | a block's normalized input | queries, keys, values, or the feed-forward's hidden |
//
// Beside it is a row of bytes, with the int8 form of whatever the next integer matmul reads. One decoder
// layer of an int8 T5 is this list, in which a NORM also scales and quantizes:
//
//     NORM       residual  -> normalized, bytes
//     LINEAR     bytes     -> queries, keys, values
//     STORE_KV   keys, values -> the paged KV cache
//     ATTENTION  queries, that cache -> in place of the queries
//     NORM       queries   -> bytes
//     LINEAR     bytes     -> added to the residual
//     NORM, LINEAR, ATTENTION, NORM, LINEAR        the same for cross-attention, over the source's cache
//     NORM       residual  -> normalized, bytes
//     LINEAR     bytes     -> hidden, through the activation
//     NORM       hidden    -> bytes
//     LIST_NONZEROS  bytes -> the lines that ReLU has not zeroed
//     LINEAR     bytes     -> added to the residual
#pragma once

#include <stdint.h>

enum {
    PANEL = 16,         // outputs that are packed side by side
    INT4_RUN = 32,      // inputs that share an int4 scale, at the least
    PADDED_INPUTS = 64, // an int8 matrix has zeros up to a multiple of so many inputs
    QUERY_ROWS = 24,    // queries that attend together
    SEGMENTS = 32,      // parts of the vocabulary, each with a top-k of its own
};

// The formats before INT8 are multiplied as floats. SCALED_BYTES are signed, and are for the KV cache.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, SCALED_BYTES, INT8, INT4, INT8_BY_OUTPUT } Format;

// What rounding an fp32 weight to 16 bits took away.
typedef struct {
    int32_t input, output;
    float residual;
} Correction;

// Weights in panels. Floats are [inputs][PANEL], int8 is [inputs / 4][PANEL][4], and int4 is
// [inputs / 8][PANEL][4], with inputs 0 to 3 in the low halves of the bytes and 8 added to each.
// INT8_BY_OUTPUT is [PANEL][inputs], for a head of which single outputs are computed.
typedef struct {
    int64_t format, inputs, outputs, panel_bytes;
    uint8_t *panels;
    int64_t group;            // inputs that share a scale: all of them in int8
    float *scales;            // [panels][groups][PANEL]
    float *sums;              // of each output's weights, to cancel an input's zero point
    const int64_t *corrected; // null, or where each panel's corrections start
    const Correction *corrections;
} Matrix;

// Each source has one span in each set.
typedef enum {
    TOKENS,    // the rows being computed, and in the encoder their keys and values
    SUMMARIES, // rows that each sum a block of tokens, and their keys and values
    SOURCE,    // the encoder's output, as cross-attention keys and values
    SPAN_SETS,
    PAGED = SPAN_SETS, // not a span: the decoder's earlier tokens, in the paged KV cache
} SpanSet;

typedef struct {
    int64_t first_row, rows;
    uint8_t *kv; // [layers][heads], each a matrix of keys and then one of values
} Span;

// An int8 activation is (byte - zero_point) * scale.
typedef struct {
    float scale, zero_point;
} Quantization;

typedef struct {
    int64_t id;
    float logit;
} Candidate;

// Each row's named tokens, then its `top_k` best others.
typedef struct {
    int64_t named, top_k;
    int64_t *ids;           // [rows][named + top_k]. The named ones are given in rising order, then -1.
    float *logits;          // the same shape, or [rows][vocabulary] for ALL_LOGITS
    float *logsumexp;       // null, or [rows][2]: over all tokens, and over those not named
    Candidate *candidates;  // scratch, [rows][SEGMENTS][top_k]
    float *partial;         // scratch: what the head's first operation tells its second about each row
    _Atomic(float) *floors; // scratch, [rows]: what a logit must reach to be among the best
} TopK;

// The weights of some cross-attention heads, which are counted through the decoder's layers.
typedef struct {
    float *weights;        // null, or [rows][heads][tokens]
    const int64_t *places; // for each of the decoder's heads, its place among those recorded, or -1
    int64_t heads, tokens;
} Recording;

typedef struct {
    int64_t threads, sources;
    const Span *spans; // [SPAN_SETS][sources]
    float *activations;
    int64_t stride;
    uint8_t *bytes; // each row's latest quantized input
    int64_t byte_stride;
    Quantization *quantizations;
    uint16_t *nonzeros;       // [rows][stride]: how many lines of a sparse input are not zero, and then which
    const int64_t *token_ids; // by row
    const int64_t *position_ids; // by row, or -1 for no position vector
    int64_t new_tokens;          // rows of each beam
    const int64_t *lengths;      // by source: tokens in the paged KV cache, the new ones included
    uint8_t *const *slots;       // [beams][slot_stride]: each token's [layers][heads][key, value]
    int64_t slot_stride;
    float *scratch; // [threads][QUERY_ROWS][scratch_stride]
    int64_t scratch_stride;
    TopK top;
    Recording recording;
} Call;

typedef struct {
    int64_t output;
    const Matrix *table;     // a token's vector is the weights of one output
    const float *gain;       // multiplies it
    const Matrix *positions; // null, or added to it
    int64_t replaced_token;
    const float *replacement; // null, or that token's vector
} Embed;

typedef enum { NO_NORM, RMS_NORM, LAYER_NORM } NormKind;

// output = norm(input) * gain + bias, where any part may be absent, and also its int8 form if asked.
typedef struct {
    int64_t rows, input, output, size, kind, quantizes;
    const float *gain, *bias;
    float epsilon;
    int64_t adds; // 1 to add the result to the output instead, which uses up the input
} Norm;

// Rotary positions: in each head, value i and value i + head_size / 2 turn by position * frequencies[i].
typedef struct {
    int64_t column, heads, head_size;
    const float *frequencies;
} Rotate;

typedef enum { IDENTITY, RELU, GELU, GELU_TANH, SILU } Activation;
typedef enum { ASSIGN, ADD, MULTIPLY } Update;

// output (=, += or *=) activation(input @ matrix + bias). An integer matrix reads the int8 input.
typedef struct {
    int64_t rows, input, output, activation, update;
    const Matrix *matrix;
    const float *bias; // null, or padded to whole panels
    float cap;         // 0, or a soft cap that comes before the activation
    int64_t is_sparse; // 1 if LIST_NONZEROS has run with these same arguments
} Linear;

// Tokens after the last whole block belong to that block.
typedef struct {
    int64_t column, size, block_size;
} SumBlocks;

// Where one layer's keys and values are kept.
typedef struct {
    int64_t set, layer, format, heads, head_size;
} KvCache;

typedef struct {
    int64_t keys, values;
    KvCache cache;
} StoreKv;

typedef struct {
    KvCache cache;
    int64_t behind, ahead; // how far from its query a key may be, or -1 in both
    int64_t block_size;    // 1, or the tokens in each summary
    int64_t max_distance;
    const float *bias; // null, or [heads][key - query], with PANEL more copies of the value at each end
} Keys;

// One softmax over all the parts' keys. Neighbouring query heads share a KV head if there are fewer of those.
typedef struct {
    int64_t queries, output, parts;
    Keys keys[2];
    float scale;
    int64_t heads;      // of the queries
    float cap;          // 0, or a soft cap on the scaled scores
    int64_t first_head; // over SOURCE keys, how many heads the earlier layers have
} Attention;

// A sketch holds (weights - centre) / spreads, and reads the int8 form of input * spreads. With that input,
// |logit - its estimate| <= |input| * weight_errors + |input's rounding| * weight_norms.
typedef struct {
    Linear linear;
    const Matrix *sketch;
    const float *weight_errors, *weight_norms, *centre, *spreads;
} Head;

typedef enum {
    EMBED,
    NORM,
    LINEAR,
    SUM_BLOCKS,
    STORE_KV,
    ATTENTION,
    ALL_LOGITS,
    SCAN_VOCABULARY, // then MERGE_TOP_K
    MERGE_TOP_K,
    SCREEN_VOCABULARY, // then RESCORE
    RESCORE,
    ROTATE,
    LIST_NONZEROS,
    ESTIMATE_VOCABULARY, // with a shortlist's low-rank head, then COMPUTE_CANDIDATES with the exact one
    COMPUTE_CANDIDATES,
    REFINE_SUMS, // after RESCORE, for the logsumexp of a float head, and then ADD_UP_SUMS
    ADD_UP_SUMS,
} OperationKind;

typedef struct {
    int64_t kind;
    int64_t waits; // 0 when it may overlap the operation before it
    const void *arguments;
} Operation;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

EXPORT void run_program(const Operation *operations, int64_t count, const Call *call);
// Makes this thread a helper, which works on other threads' calls and sleeps when there are none.
EXPORT void help_forever(void);
// For the child of a fork, which has none of its parent's threads.
EXPORT void forget_helpers(void);

EXPORT void sum_weights(const Matrix *matrix);
// Fills a head's int8 or int4 sketch, and gives the norm of each output's rounding error and rounded weights.
EXPORT void sketch_matrix(const Head *head, float *errors, float *norms);

EXPORT int supports(const char *instruction_set);
