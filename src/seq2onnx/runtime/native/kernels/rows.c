// Kernels that work on each row by itself: embeddings, norms, quantization, rotation and sums of blocks.
#include "kernels.h"

static void add_embedding(const Matrix *table, int64_t id, const float *gain, float *x) {
    assert(id >= 0 && id < table->outputs && table->format != INT4);
    for (int64_t i = 0; i < table->inputs; i++)
        x[i] += weights_at(table, i, id - id % LANES)[id % LANES] * (gain ? gain[i] : 1);
    if (!table->corrected)
        return;
    for (int64_t i = table->corrected[id / PANEL]; i < table->corrected[id / PANEL + 1]; i++) {
        Correction correction = table->corrections[i];
        if (correction.output == id)
            x[correction.input] += correction.residual * (gain ? gain[correction.input] : 1);
    }
}

static int64_t count_tokens(const void *arguments, const Call *call) { return row_tasks(call, TOKENS); }

static void run_embed(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Embed *embed = arguments;
    Range rows = part_of(rows_of(call, TOKENS), task, row_tasks(call, TOKENS));
    for (int64_t row = rows.start; row < rows.stop; row++) {
        float *x = row_at(call, row, embed->output);
        memset(x, 0, (size_t)embed->table->inputs * sizeof(float));
        if (embed->replacement && call->token_ids[row] == embed->replaced_token)
            memcpy(x, embed->replacement, (size_t)embed->table->inputs * sizeof(float));
        else
            add_embedding(embed->table, call->token_ids[row], embed->gain, x);
        if (embed->positions && call->position_ids[row] >= 0)
            add_embedding(embed->positions, call->position_ids[row], NULL, x);
    }
}

static void normalize(const Norm *norm, const float *x, float *y) {
    const int64_t size = norm->size;
    if (norm->kind == NO_NORM && !norm->bias) {
        for (int64_t i = 0; i < size; i += LANES)
            store_up_to(y + i, load_up_to(x + i, size - i) * load_up_to(norm->gain + i, size - i), size - i);
        return;
    }
    Floats sum = splat(0), squares = splat(0);
    for (int64_t i = 0; norm->kind == LAYER_NORM && i < size; i += LANES)
        sum += load_up_to(x + i, size - i);
    const float mean = sum_of(sum) / (float)size;
    for (int64_t i = 0; i < size; i += LANES) {
        store_up_to(y + i, load_up_to(x + i, size - i) - mean, size - i);
        Floats centred = load_up_to(y + i, size - i);
        squares = multiply_add(centred, centred, squares);
    }
    const float scale = norm->kind == NO_NORM ? 1 : 1 / sqrtf(sum_of(squares) / (float)size + norm->epsilon);
    for (int64_t i = 0; i < size; i += LANES) {
        Floats scaled = load_up_to(y + i, size - i) * scale * load_up_to(norm->gain + i, size - i);
        store_up_to(y + i, norm->bias ? scaled + load_up_to(norm->bias + i, size - i) : scaled, size - i);
    }
}

// The row's own range is spread over the bytes, so its result does not depend on the other rows.
static Quantization quantize(const float *x, int64_t size, uint8_t *bytes) {
    Floats low = splat(0), high = splat(0);
    Ints is_nan = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        Floats values = load_up_to(x + i, size - i);
        low = minimum(low, values), high = maximum(high, values), is_nan |= values != values;
    }
    // One level is spare, because the zero point is rounded too.
    const float below = largest_of(-low), scale = fmaxf((largest_of(high) + below) / 254, 1e-30f);
    const float zero_point = to_floats(nearest(splat(below / scale)))[0];
    for (int64_t i = 0; i < size; i += LANES) {
        Floats levels = multiply_add(load_up_to(x + i, size - i), splat(1 / scale), splat(zero_point));
        store_bytes(bytes + i, nearest(maximum(splat(0), levels)) ^ BYTE_OFFSET);
    }
    memset(bytes + size, 0, (size_t)(round_up(size, INT4_RUN) - size)); // matmuls read whole lines
    return (Quantization){any(is_nan) ? NAN : scale, zero_point - BYTE_OFFSET};
}

static int64_t count_norm(const void *norm, const Call *call) {
    return row_tasks(call, ((const Norm *)norm)->rows);
}

static void run_norm(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Norm *norm = arguments;
    assert(most(norm->input, norm->output) + norm->size <= call->stride);
    assert(!norm->quantizes || round_up(norm->size, INT4_RUN) <= call->byte_stride);
    Range rows = part_of(rows_of(call, norm->rows), task, row_tasks(call, norm->rows));
    for (int64_t row = rows.start; row < rows.stop; row++) {
        float *x = row_at(call, row, norm->input), *y = row_at(call, row, norm->output);
        for (int64_t i = 0; i < norm->size; i += 16) // a matmul has pushed the next row out of the cache
            prefetch(x, (call->stride + i) * 4), prefetch(y, (call->stride + i) * 4);
        if (norm->gain)
            normalize(norm, x, norm->adds ? x : y);
        for (int64_t i = 0, size = norm->size; norm->adds && i < size; i += LANES)
            store_up_to(y + i, load_up_to(y + i, size - i) + load_up_to(x + i, size - i), size - i);
        if (norm->quantizes)
            call->quantizations[row] = quantize(y, norm->size, call->bytes + row * call->byte_stride);
    }
}

static void rotate_row(const Rotate *rotate, int64_t position, float *x) {
    const int64_t half = rotate->head_size / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        const Floats angles = load_up_to(rotate->frequencies + i, half - i) * (float)position;
        Floats cosines = {0}, sines = {0};
        for (int lane = 0; lane < LANES; lane++)
            cosines[lane] = cosf(angles[lane]), sines[lane] = sinf(angles[lane]);
        for (int64_t head = 0; head < rotate->heads; head++) {
            float *first = x + head * rotate->head_size + i, *second = first + half;
            const Floats a = load_up_to(first, half - i), b = load_up_to(second, half - i);
            store_up_to(first, a * cosines - b * sines, half - i);
            store_up_to(second, b * cosines + a * sines, half - i);
        }
    }
}

static void run_rotate(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Rotate *rotate = arguments;
    assert(rotate->head_size % 2 == 0 && rotate->column + rotate->heads * rotate->head_size <= call->stride);
    Range rows = part_of(rows_of(call, TOKENS), task, row_tasks(call, TOKENS));
    for (int64_t row = rows.start; row < rows.stop; row++)
        rotate_row(rotate, call->position_ids[row], row_at(call, row, rotate->column));
}

static int64_t count_sources(const void *arguments, const Call *call) { return call->sources; }

static void run_sum_blocks(const void *arguments, const Call *call, int64_t source, int64_t thread) {
    const SumBlocks *blocks = arguments;
    const Span *tokens = span_of(call, TOKENS, source), *summaries = span_of(call, SUMMARIES, source);
    assert(summaries->rows == tokens->rows / blocks->block_size);
    for (int64_t block = 0; block < summaries->rows; block++) {
        float *sum = row_at(call, summaries->first_row + block, blocks->column);
        int64_t stop = block == summaries->rows - 1 ? tokens->rows : (block + 1) * blocks->block_size;
        memset(sum, 0, (size_t)blocks->size * sizeof(float));
        for (int64_t token = block * blocks->block_size; token < stop; token++)
            for (int64_t i = 0; i < blocks->size; i++)
                sum[i] += row_at(call, tokens->first_row + token, blocks->column)[i];
    }
}

const Kernel embed_kernel = {count_tokens, run_embed}, norm_kernel = {count_norm, run_norm},
             rotate_kernel = {count_tokens, run_rotate}, sum_blocks_kernel = {count_sources, run_sum_blocks};
