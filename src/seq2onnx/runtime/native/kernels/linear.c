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

static Rows input_of(const Linear *linear, const Call *call, int64_t row) {
    if (linear->matrix->format >= INT8)
        return (Rows){call->bytes + row * call->byte_stride, call->byte_stride, call->quantizations + row};
    return (Rows){row_at(call, row, linear->input), call->stride * 4, NULL};
}

INLINE uint16_t *nonzeros_of(const Call *call, int64_t row) { return call->nonzeros + row * call->stride; }

// A line's inputs are four bytes, whether they are one float or four integers.
INLINE int64_t lines_of(const Matrix *matrix) {
    return matrix->format == INT8 ? divide_up(matrix->inputs, 4) : matrix->inputs;
}

static int64_t count_rows(const void *linear, const Call *call) {
    return row_tasks(call, ((const Linear *)linear)->rows);
}

static void list_nonzeros(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Linear *linear = arguments;
    const Range rows = part_of(rows_of(call, linear->rows), task, count_rows(linear, call));
    const int64_t lines = lines_of(linear->matrix);
    assert(lines < call->stride && lines <= UINT16_MAX);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const uint32_t *inputs = input_of(linear, call, row).values;
        uint16_t *list = nonzeros_of(call, row);
        int64_t count = 0;
        UNROLLED for (int64_t line = 0; line < lines;
                      line++) { // without a branch, which could not be predicted
            list[1 + count] = (uint16_t)line;
            count += inputs[line] != 0;
        }
        list[0] = (uint16_t)count;
    }
}

// A row by itself uses each weight that it reads only once, so it must skip most lines to beat a tile.
static bool is_sparse_enough(const Linear *linear, const Call *call, Range rows) {
    int64_t nonzeros = 0;
    for (int64_t row = rows.start; row < rows.stop; row++)
        nonzeros += nonzeros_of(call, row)[0];
    return nonzeros * 3 < length_of(rows) * lines_of(linear->matrix);
}

void linear_block(const Linear *linear, const Call *call, Range rows, Range panels, float output[][BLOCK]) {
    const Matrix *matrix = linear->matrix;
    assert(length_of(rows) <= BLOCK_ROWS && length_of(panels) <= BLOCK_PANELS);
    assert(matrix->format < INT8 || round_up(matrix->inputs, PADDED_INPUTS) <= call->byte_stride);
    assert(matrix->format >= INT8 || linear->input + matrix->inputs <= call->stride);
    if (linear->is_sparse && length_of(panels) == BLOCK_PANELS && is_sparse_enough(linear, call, rows))
        multiply_sparse(input_of(linear, call, rows.start), length_of(rows), nonzeros_of(call, rows.start),
                        call->stride, matrix, panels.start, output);
    else
        multiply(input_of(linear, call, rows.start), length_of(rows), matrix, panels, (float *)output, BLOCK);
    for (int64_t i = 0; linear->bias && i < length_of(panels) * PANEL; i += LANES) {
        Floats bias = load(linear->bias + panels.start * PANEL + i);
        for (int64_t row = 0; row < length_of(rows); row++)
            store(output[row] + i, load(output[row] + i) + bias);
    }
}

static int64_t row_parts(const Linear *linear, const Call *call) {
    return divide_up(length_of(rows_of(call, linear->rows)), BLOCK_ROWS);
}

// A task is one block. Neighbouring tasks have neighbouring weights, so a thread reads them in one stream.
static int64_t count_blocks(const void *arguments, const Call *call) {
    const Linear *linear = arguments;
    return row_parts(linear, call) * divide_up(linear->matrix->outputs, BLOCK);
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
    const int64_t outputs = linear->matrix->outputs, blocks = divide_up(outputs, BLOCK),
                  block = task % blocks;
    const int64_t activation = linear->activation, update = linear->update;
    const int64_t size = least(BLOCK, outputs - block * BLOCK), panel = block * BLOCK_PANELS;
    const Range rows = part_of(rows_of(call, linear->rows), task / blocks, row_parts(linear, call));
    _Alignas(64) float results[BLOCK_ROWS][BLOCK];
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

static void run_linear(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Linear *linear = arguments;
    assert(linear->output + linear->matrix->outputs <= call->stride);
    compute(linear, call, task, row_at(call, 0, linear->output), call->stride);
}

static void run_all_logits(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Linear *linear = arguments;
    compute(linear, call, task, call->top.logits, linear->matrix->outputs);
}

const Kernel linear_kernel = {count_blocks, run_linear}, all_logits_kernel = {count_blocks, run_all_logits},
             nonzeros_kernel = {count_rows, list_nonzeros};
