// Linear layers. The bias, the activation and the residual sum are applied while a block is in the cache.
#include "kernels.h"

INLINE Floats sigmoid_times(Floats x, Floats gate) { return x / (1 + exponential(-gate)); }

// By Abramowitz and Stegun's formula 7.1.26, which gives erf within 1.5e-7.
INLINE Floats gelu(Floats x) {
    Floats t = 1 / (1 + 0.3275911f * 0.70710678f * absolute(x));
    static const float coefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats series = splat(1.061405429f);
    for (int i = 0; i < 4; i++)
        series = multiply_add(series, t, splat(coefficients[i]));
    Floats tail = 0.5f * series * t * exponential(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE Floats activate(int64_t activation, Floats x) {
    switch (activation) {
    case RELU:
        return maximum(splat(0), x);
    case GELU:
        return gelu(x);
    case GELU_TANH:
        return sigmoid_times(x, 1.59576912f * multiply_add(0.044715f * x * x, x, x));
    case SILU:
        return sigmoid_times(x, x);
    default:
        return x;
    }
}

void linear_block(const Linear *linear, const Call *call, Range rows, Range panels, float output[][BLOCK]) {
    assert(length_of(rows) <= BLOCK_ROWS && length_of(panels) <= BLOCK_PANELS);
    assert(linear->matrix->format < INT8 || linear->matrix->inputs <= call->byte_stride);
    assert(linear->matrix->format >= INT8 || linear->input + linear->matrix->inputs <= call->stride);
    Rows input = {row_at(call, rows.start, linear->input), call->stride * 4, NULL};
    if (linear->matrix->format >= INT8)
        input = (Rows){call->bytes + rows.start * call->byte_stride, call->byte_stride,
                       call->quantizations + rows.start};
    multiply(input, length_of(rows), linear->matrix, panels, (float *)output, BLOCK);
    for (int64_t i = 0; linear->bias && i < length_of(panels) * PANEL; i += LANES) {
        Floats bias = load(linear->bias + panels.start * PANEL + i);
        for (int64_t row = 0; row < length_of(rows); row++)
            store(output[row] + i, load(output[row] + i) + bias);
    }
}

static int64_t row_parts(const Linear *linear, const Call *call) {
    return divide_up(length_of(rows_of(call, linear->rows)), BLOCK_ROWS);
}

// Few rows are bound by memory, where long unbroken reads matter. Many rows gain from an even finish.
static int64_t column_parts(const Linear *linear, const Call *call) {
    int64_t per_thread = length_of(rows_of(call, linear->rows)) > 8 ? 4 : 1;
    return least(divide_up(linear->matrix->outputs, BLOCK), call->threads * per_thread);
}

static int64_t count_tasks(const void *linear, const Call *call) {
    return row_parts(linear, call) * column_parts(linear, call);
}

INLINE void finish_rows(const int64_t activation, const int64_t update, const int64_t size, int64_t rows,
                        float results[][BLOCK], float *to, int64_t stride) {
    for (int64_t row = 0; row < rows; row++, to += stride)
        for (int64_t i = 0; i < size; i += LANES) {
            Floats y = activate(activation, load(results[row] + i));
            if (update != ASSIGN)
                y = update == ADD ? y + load_up_to(to + i, size - i) : y * load_up_to(to + i, size - i);
            store_up_to(to + i, y, size - i);
        }
}

// `output` is the place of row 0 and output 0.
static void compute(const Linear *linear, const Call *call, int64_t task, float *output, int64_t stride) {
    const int64_t outputs = linear->matrix->outputs, parts = column_parts(linear, call);
    const int64_t activation = linear->activation, update = linear->update;
    Range rows = part_of(rows_of(call, linear->rows), task / parts, row_parts(linear, call));
    Range blocks = part_of((Range){0, divide_up(outputs, BLOCK)}, task % parts, parts);
    _Alignas(64) float results[BLOCK_ROWS][BLOCK];
    for (int64_t block = blocks.start; block < blocks.stop; block++) {
        const int64_t size = least(BLOCK, outputs - block * BLOCK), panel = block * BLOCK_PANELS;
        float *to = output + rows.start * stride + block * BLOCK;
        for (int64_t row = 0; row < length_of(rows); row++)
            UNROLLED_FOR (line, BLOCK / 16)
                prefetch(to, (row * stride + line * 16) * 4);
        linear_block(linear, call, rows, (Range){panel, panel + divide_up(size, PANEL)}, results);
        for (int64_t row = 0; linear->cap != 0 && row < length_of(rows); row++)
            for (int64_t i = 0; i < size; i += LANES)
                store(results[row] + i, soft_cap(load(results[row] + i), linear->cap));
        // The usual cases get loops of their own.
        if (size < BLOCK)
            finish_rows(activation, update, size, length_of(rows), results, to, stride);
        else if (activation == IDENTITY && update == ASSIGN)
            finish_rows(IDENTITY, ASSIGN, BLOCK, length_of(rows), results, to, stride);
        else if (activation == IDENTITY)
            finish_rows(IDENTITY, update, BLOCK, length_of(rows), results, to, stride);
        else
            finish_rows(activation, update, BLOCK, length_of(rows), results, to, stride);
    }
}

static void run_linear(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Linear *linear = arguments;
    assert(linear->output + linear->matrix->outputs <= call->stride);
    compute(linear, call, task, row_at(call, 0, linear->output), call->stride);
}

static void run_all_logits(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Linear *linear = arguments;
    compute(linear, call, task, call->top.logits, linear->matrix->outputs);
}

const Kernel linear_kernel = {count_tasks, run_linear}, all_logits_kernel = {count_tasks, run_all_logits};
