// What the kernels share. Each kernel is a pair: how many tasks an operation has, and how to do one.
// How work is cut into tasks, or rows into tiles, never changes a result.
#pragma once

#include <assert.h>

#include "program.h"
#include "vector.h"

enum {
    BLOCK_PANELS = 4, // a linear layer computes this many panels at once,
    BLOCK_ROWS = 96,  // for at most this many rows
    BLOCK = BLOCK_PANELS * PANEL,
};

typedef struct {
    int64_t (*count)(const void *arguments, const Call *call);
    void (*run)(const void *arguments, const Call *call, int64_t task, int64_t thread);
} Kernel;

extern const Kernel embed_kernel, norm_kernel, linear_kernel, sum_blocks_kernel, store_kv_kernel,
    attention_kernel, all_logits_kernel, scan_kernel, merge_kernel, screen_kernel, rescore_kernel,
    rotate_kernel, nonzeros_kernel, estimate_kernel, candidates_kernel, refine_kernel, add_up_kernel;

typedef struct {
    int64_t start, stop;
} Range;

// A matmul's left operand, from its first row: floats, or bytes for an integer matrix.
typedef struct {
    const void *values;
    int64_t stride; // in bytes
    const Quantization *quantizations;
} Rows;

// output[rows][panels * PANEL] = input @ those panels of the matrix
void multiply(Rows input, int64_t rows, const Matrix *matrix, Range panels, float *output,
              int64_t output_stride);

// The same for one whole block, reading only each row's listed lines, because its other inputs are zero.
void multiply_sparse(Rows input, int64_t rows, const uint16_t *nonzeros, int64_t list_stride,
                     const Matrix *matrix, int64_t panel, float output[][BLOCK]);

// The part of `multiply` that is for INT8_BY_OUTPUT.
void multiply_by_output(Rows input, int64_t rows, const Matrix *matrix, Range panels, float *output,
                        int64_t output_stride);

// The same for at most one block of a linear layer, with its bias and without its cap or activation.
void linear_block(const Linear *linear, const Call *call, Range rows, Range panels, float output[][BLOCK]);

// One input's weights for LANES outputs, from `output` on. Not for int4, and without corrections.
Floats weights_at(const Matrix *matrix, int64_t input, int64_t output);

INLINE float *row_at(const Call *call, int64_t row, int64_t column) {
    assert(row >= 0 && column >= 0 && column < call->stride);
    return call->activations + row * call->stride + column;
}

INLINE const Span *span_of(const Call *call, int64_t set, int64_t source) {
    assert(set >= 0 && set < SPAN_SETS && source >= 0 && source < call->sources);
    return &call->spans[set * call->sources + source];
}

INLINE Range rows_of(const Call *call, int64_t set) {
    const Span *last = span_of(call, set, call->sources - 1);
    return (Range){span_of(call, set, 0)->first_row, last->first_row + last->rows};
}

INLINE int64_t length_of(Range range) { return range.stop - range.start; }

// How many tasks a kernel that works row by row has.
INLINE int64_t row_tasks(const Call *call, int64_t set) {
    return least(divide_up(length_of(rows_of(call, set)), 4), 4 * call->threads);
}

// One of several nearly equal parts.
INLINE Range part_of(Range whole, int64_t part, int64_t parts) {
    int64_t length = length_of(whole);
    return (Range){whole.start + length * part / parts, whole.start + length * (part + 1) / parts};
}

INLINE int64_t panels_of(const Matrix *matrix) { return divide_up(matrix->outputs, PANEL); }

INLINE int64_t float_bytes(int64_t format) { return format == FLOAT32 ? 4 : format == SCALED_BYTES ? 1 : 2; }

INLINE Floats load_as(int64_t format, const void *from) {
    if (format == SCALED_BYTES)
        return to_floats(load_bytes(from));
    return format == FLOAT32 ? load(from) : format == FLOAT16 ? load_float16(from) : load_bfloat16(from);
}

// cap * tanh(x / cap), or x itself for a cap of 0. What is hidden with -INFINITY stays so.
INLINE Floats soft_cap(Floats x, float cap) {
    if (cap == 0)
        return x;
    return choose(x == -INFINITY, x, cap - 2 * cap / (1 + exponential(x * (2 / cap))));
}

// A hint, so the address may lie outside any array.
INLINE void prefetch(const void *base, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
