// The output head with a shortlist: a low-rank head estimates every logit, and only the tokens with the
// highest estimates are computed exactly.
//
// A panel would bring 15 other tokens' weights along with each candidate's, so the exact head is kept in
// INT8_BY_OUTPUT, which this file multiplies.
#include "head.h"

// Token t is in group t % GROUPS. The candidates are the tokens that reach the best estimate of the
// CHOSEN_GROUPS-th best group, which makes about 512 of them.
enum { GROUPS = 1024, CHOSEN_GROUPS = 400, BISECTIONS = 14, SEARCHED = 4096, TAIL_STRIDE = 8 };

static const uint16_t FLOAT16_MINUS_INFINITY = 0xFC00;
static const float LARGEST_FLOAT16 = 65504;

typedef int32_t Quad __attribute__((vector_size(16)));

INLINE const uint8_t *weights_of_output(const Matrix *matrix, int64_t output) {
    return matrix->panels + output * (matrix->panel_bytes / PANEL);
}

// Adds up the lanes of each of four vectors.
INLINE Quad sums_of_lanes(const Ints vectors[4]) {
    Quad quads[4][LANES / 4];
    memcpy(quads, vectors, sizeof quads);
    UNROLLED_FOR (i, 4)
        UNROLLED_FOR (part, LANES / 4 - 1)
            quads[i][0] += quads[i][part + 1];
    const Quad a = quads[0][0], b = quads[1][0], c = quads[2][0], d = quads[3][0];
    const Quad ab = (Quad){a[0], b[0], a[1], b[1]} + (Quad){a[2], b[2], a[3], b[3]},
               cd = (Quad){c[0], d[0], c[1], d[1]} + (Quad){c[2], d[2], c[3], d[3]};
    return (Quad){ab[0], ab[1], cd[0], cd[1]} + (Quad){ab[2], ab[3], cd[2], cd[3]};
}

// Four bytes are loaded as one float, so that a ragged end is filled with zeros.
INLINE void add_products(Ints sums[4], const float *input, const float *const weights[4], int64_t line,
                         int64_t left) {
    const Ints x = (Ints)load_up_to(input + line, left);
    UNROLLED_FOR (i, 4)
        sums[i] = dot_bytes(sums[i], x, (Bytes)load_up_to(weights[i] + line, left));
}

// Computes any PANEL outputs for one row. The results equal those of the int8 tile, bit for bit.
static void multiply_outputs(const void *input, Quantization quantization, const Matrix *matrix,
                             const int64_t outputs[PANEL], float *results) {
    const int64_t lines = divide_up(matrix->inputs, 4), whole_lines = lines - lines % LANES;
    int32_t products[PANEL];
    float scales[PANEL], weight_sums[PANEL];
    for (int i = 0; i < PANEL; i++)
        scales[i] = matrix->scales[outputs[i]], weight_sums[i] = matrix->sums[outputs[i]];
    for (int first = 0; first < PANEL; first += 4) {
        const float *weights[4];
        Ints sums[4] = {0};
        UNROLLED_FOR (i, 4)
            weights[i] = (const float *)weights_of_output(matrix, outputs[first + i]);
        for (int64_t line = 0; line < whole_lines; line += LANES)
            add_products(sums, input, weights, line, LANES);
        if (whole_lines < lines)
            add_products(sums, input, weights, whole_lines, lines - whole_lines);
        const Quad four = sums_of_lanes(sums);
        memcpy(products + first, &four, sizeof four);
    }
    for (int i = 0; i < PANEL; i += LANES) {
        const Floats scaled = to_floats((Ints)load(products + i)) * load(scales + i);
        store(results + i, multiply_add(load(weight_sums + i), splat(-quantization.zero_point), scaled) *
                               quantization.scale);
    }
}

void multiply_by_output(Rows input, int64_t rows, const Matrix *matrix, Range panels, float *output,
                        int64_t output_stride) {
    const int64_t share = divide_up(matrix->panel_bytes, rows); // of the next panel, for each row to fetch
    for (int64_t panel = panels.start; panel < panels.stop; panel++, output += PANEL) {
        int64_t outputs[PANEL];
        for (int i = 0; i < PANEL; i++)
            outputs[i] = panel * PANEL + i;
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t offset = row * share; offset < (row + 1) * share; offset += 64)
                prefetch(matrix->panels, (panel + 1) * matrix->panel_bytes + offset);
            multiply_outputs((const uint8_t *)input.values + row * input.stride, input.quantizations[row],
                             matrix, outputs, output + row * output_stride);
        }
    }
}

INLINE int64_t padded_vocabulary(const Head *head) { return panels_of(head->linear.matrix) * PANEL; }

// A row's estimates are kept in fp16, which halves the memory that they pass through.
INLINE uint16_t *estimates_of(const Head *head, const Call *call, int64_t row) {
    return (uint16_t *)call->top.partial + row * padded_vocabulary(head);
}

static void estimate(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Head *head = arguments;
    const Range rows = part_of(rows_of(call, TOKENS), task / SEGMENTS, row_parts(call));
    const Range panels = segment_panels(head, task % SEGMENTS);
    assert(head->linear.bias);
    Linear product = head->linear;
    product.bias = NULL; // adding it below saves a pass over the block
    _Alignas(64) float logits[BLOCK_ROWS][BLOCK];
    for (int64_t first = panels.start; first < panels.stop; first += BLOCK_PANELS) {
        const Range block = {first, least(first + BLOCK_PANELS, panels.stop)};
        const float *bias = head->linear.bias + first * PANEL;
        linear_block(&product, call, rows, block, logits);
        for (int64_t row = rows.start; row < rows.stop; row++) {
            uint16_t *estimates = estimates_of(head, call, row) + first * PANEL;
            UNROLLED_FOR (line, BLOCK / 32)
                prefetch(estimates, (BLOCK + line * 32) * 2);
            for (int64_t i = 0; i < length_of(block) * PANEL; i += LANES)
                store_float16(estimates + i, load(logits[row - rows.start] + i) + load(bias + i));
        }
    }
}

// Returns the estimate that a candidate must reach. It depends on nothing but the row's own estimates.
static float find_threshold(const uint16_t *estimates, int64_t count) {
    Floats maxima[GROUPS / LANES], lowest = splat(LARGEST_FLOAT16), highest = splat(-LARGEST_FLOAT16);
    for (int i = 0; i < GROUPS / LANES; i++)
        maxima[i] = splat(-LARGEST_FLOAT16);
    for (int64_t start = 0; start < count; start += GROUPS)
        for (int64_t i = 0, stop = least(GROUPS, count - start) / LANES; i < stop; i++)
            maxima[i] = maximum(maxima[i], load_float16(estimates + start + i * LANES));
    for (int i = 0; i < GROUPS / LANES; i++)
        lowest = minimum(lowest, maxima[i]), highest = maximum(highest, maxima[i]);
    float low = -largest_of(-lowest), high = largest_of(highest);
    for (int step = 0; step < BISECTIONS; step++) {
        const float middle = (low + high) / 2;
        Ints reached = {0};
        for (int i = 0; i < GROUPS / LANES; i++)
            reached -= maxima[i] >= middle;
        if (sum_of(to_floats(reached)) >= CHOSEN_GROUPS)
            low = middle;
        else
            high = middle;
    }
    return low;
}

// Lists the tokens that reach the threshold, and returns their number. It has no branch to mispredict.
static int64_t find_candidates(const uint16_t *estimates, Range tokens, float threshold, int32_t *found) {
    int32_t vectors[SEARCHED / LANES];
    int64_t vector_count = 0, count = 0;
    for (int64_t first = tokens.start; first < tokens.stop; first += LANES) {
        vectors[vector_count] = (int32_t)first;
        vector_count += any(load_float16(estimates + first) >= threshold);
    }
    for (int64_t i = 0; i < vector_count; i++) {
        const Ints is_candidate = load_float16(estimates + vectors[i]) >= threshold;
        UNROLLED_FOR (lane, LANES) {
            found[count] = vectors[i] + lane;
            count -= is_candidate[lane];
        }
    }
    return count;
}

// Computes the logits of 1 to PANEL tokens.
static void compute_logits(const Head *head, const Call *call, int64_t row, const int64_t *tokens,
                           int64_t count, float logits[PANEL]) {
    const Linear *linear = &head->linear;
    int64_t outputs[PANEL];
    for (int i = 0; i < PANEL; i++)
        outputs[i] = tokens[least(i, count - 1)];
    multiply_outputs(call->bytes + row * call->byte_stride, call->quantizations[row], linear->matrix, outputs,
                     logits);
    for (int i = 0; linear->bias && i < PANEL; i++)
        logits[i] += linear->bias[outputs[i]];
}

// Computes the named tokens, and hides their estimates and the padding's.
static void compute_named(const Head *head, const Call *call, int64_t row, uint16_t *estimates) {
    const TopK *list = &call->top;
    const int64_t *named = list->ids + row * columns_of(list);
    int64_t count = 0;
    for (; count < list->named && named[count] >= 0; count++)
        estimates[named[count]] = FLOAT16_MINUS_INFINITY;
    for (int64_t token = head->linear.matrix->outputs; token < padded_vocabulary(head); token++)
        estimates[token] = FLOAT16_MINUS_INFINITY;
    for (int64_t first = 0; first < count; first += PANEL) {
        const int64_t size = least(PANEL, count - first);
        float logits[PANEL];
        compute_logits(head, call, row, named + first, size, logits);
        memcpy(list->logits + row * columns_of(list) + first, logits, (size_t)size * sizeof(float));
    }
}

// One row's way through its candidates.
typedef struct {
    const uint16_t *estimates;
    Candidate *best;
    int64_t tokens[PANEL], waiting; // found, and not yet computed
    float logsumexp;                // of the computed ones
    float excess;                   // the sum of their logits minus their estimates
    int64_t computed;
} Shortlist;

INLINE float estimate_of(const uint16_t *estimates, int64_t token) {
    return load_float16(estimates + token - token % LANES)[token % LANES];
}

static void compute_waiting(const Head *head, const Call *call, int64_t row, Shortlist *list) {
    float logits[PANEL], largest = -INFINITY;
    compute_logits(head, call, row, list->tokens, list->waiting, logits);
    for (int i = 0; i < PANEL; i++) {
        if (i >= list->waiting) {
            logits[i] = -INFINITY;
            continue;
        }
        offer(list->best, call->top.top_k, (Candidate){list->tokens[i], logits[i]});
        list->excess += logits[i] - estimate_of(list->estimates, list->tokens[i]);
        largest = logits[i] > largest ? logits[i] : largest;
    }
    list->computed += list->waiting, list->waiting = 0;
    if (!call->top.logsumexp)
        return;
    Floats sum = splat(0);
    largest = capped(head, largest);
    for (int i = 0; i < PANEL; i += LANES)
        sum += exponential(soft_cap(load(logits + i), head->linear.cap) - largest);
    list->logsumexp = log_add(list->logsumexp, largest + logf(sum_of(sum)));
}

// Returns the sum of exp(estimate - threshold) over the tokens that are not candidates. Thousands of them
// count, and none for more than 1, so a sample is as good as the estimates themselves.
static float sum_tail(const uint16_t *estimates, int64_t count, float threshold) {
    Floats sum = splat(0);
    for (int64_t first = 0; first < count; first += TAIL_STRIDE * LANES) {
        const Floats values = load_float16(estimates + first);
        sum += choose(values < threshold, exponential(values - threshold), splat(0));
    }
    return TAIL_STRIDE * sum_of(sum);
}

static void compute_candidates(const void *arguments, const Call *call, int64_t row, int64_t thread) {
    const Head *head = arguments;
    const Matrix *matrix = head->linear.matrix;
    const TopK *top = &call->top;
    const int64_t count = padded_vocabulary(head);
    assert(matrix->format == INT8_BY_OUTPUT && top->top_k <= CHOSEN_GROUPS);
    uint16_t *estimates = estimates_of(head, call, row);
    compute_named(head, call, row, estimates);
    const float threshold = find_threshold(estimates, count);
    Shortlist list = {.estimates = estimates,
                      .best = top->candidates + row * SEGMENTS * top->top_k,
                      .logsumexp = -INFINITY};
    clear(list.best, top->top_k);
    for (int64_t start = 0; start < count; start += SEARCHED) {
        int32_t tokens[SEARCHED];
        const int64_t found =
            find_candidates(estimates, (Range){start, least(start + SEARCHED, count)}, threshold, tokens);
        for (int64_t i = 0; i < found; i++) {
            for (int64_t offset = 0; offset < matrix->inputs; offset += 64)
                prefetch(weights_of_output(matrix, tokens[i]), offset);
            list.tokens[list.waiting++] = tokens[i];
            if (list.waiting == PANEL)
                compute_waiting(head, call, row, &list);
        }
    }
    if (list.waiting)
        compute_waiting(head, call, row, &list);
    write_best(head, top, row, list.best);
    if (!top->logsumexp)
        return;
    // The estimates lack what all of a row's logits have in common, which the candidates reveal.
    const float level = capped(head, threshold + list.excess / (float)list.computed);
    write_logsumexp(top, row, log_add(list.logsumexp, level + logf(sum_tail(estimates, count, threshold))));
}

const Kernel estimate_kernel = {count_segments, estimate},
             candidates_kernel = {count_rows, compute_candidates};
