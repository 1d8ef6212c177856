// The output head, as the top-k of each row. No row of logits is ever written.
//
// Scanning computes every logit, and keeps the best and the logsumexp. Screening reads only a low-precision
// sketch of the head, which bounds each panel's logits, and then computes the panels that could hold the
// best. A soft cap keeps the order, so both rank plain logits and cap only those that they report or sum.
#include <stdatomic.h>

#include "head.h"

static void offer_from(Candidate *best, int64_t count, float floor, const float *logits, Range tokens) {
    for (int64_t i = 0; i < length_of(tokens); i += LANES)
        if (any(~(load(logits + i) < floor)))
            for (int64_t j = i; j < i + LANES; j++)
                if (!(logits[j] < floor))
                    offer(best, count, (Candidate){tokens.start + j, logits[j]});
}

// Moves the named tokens' logits to the result, and hides them and the padding. `next` is the first of the
// row's named tokens to look at, and the one after these tokens is returned.
static int64_t set_aside(const Head *head, const TopK *list, int64_t row, int64_t next, float *logits,
                         Range tokens) {
    const int64_t *named = list->ids + row * columns_of(list);
    for (; next < list->named && named[next] >= 0 && named[next] < tokens.stop; next++)
        if (named[next] >= tokens.start) {
            list->logits[row * columns_of(list) + next] = logits[named[next] - tokens.start];
            logits[named[next] - tokens.start] = -INFINITY;
        }
    for (int64_t token = head->linear.matrix->outputs; token < tokens.stop; token++)
        logits[token - tokens.start] = -INFINITY;
    return next;
}

typedef struct {
    Floats sum; // of exp(logit - largest)
    float largest;
    int64_t next_named;
} RowScan;

// Logits this far below the largest add less to the sum than its own rounding does.
static const float NEGLIGIBLE = 24;

INLINE void add_to_sum(const Head *head, RowScan *state, const float *logits, int64_t count, float largest) {
    const float cap = head->linear.cap;
    if (!(largest > state->largest - NEGLIGIBLE))
        return;
    if (largest > state->largest) {
        state->sum *= exponential(splat(state->largest - largest));
        state->largest = largest;
    }
    for (int64_t i = 0; i < count; i += LANES)
        state->sum += exponential(soft_cap(load(logits + i), cap) - state->largest);
}

static void scan(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Head *head = arguments;
    const TopK *list = &call->top;
    const int64_t segment = task % SEGMENTS, top_k = list->top_k;
    const Range rows = part_of(rows_of(call, TOKENS), task / SEGMENTS, row_parts(call)),
                panels = segment_panels(head, segment);
    _Alignas(64) float logits[BLOCK_ROWS][BLOCK];
    RowScan scans[BLOCK_ROWS];
    for (int64_t row = rows.start; row < rows.stop; row++) {
        scans[row - rows.start] = (RowScan){splat(0), -INFINITY, 0};
        clear(list->candidates + (row * SEGMENTS + segment) * top_k, top_k);
    }
    for (int64_t panel = panels.start; panel < panels.stop; panel += BLOCK_PANELS) {
        const Range block = {panel, least(panel + BLOCK_PANELS, panels.stop)},
                    tokens = {panel * PANEL, block.stop * PANEL};
        linear_block(&head->linear, call, rows, block, logits);
        for (int64_t row = rows.start; row < rows.stop; row++) {
            RowScan *state = &scans[row - rows.start];
            float *x = logits[row - rows.start];
            state->next_named = set_aside(head, list, row, state->next_named, x, tokens);
            Floats top = splat(-INFINITY);
            for (int64_t i = 0; i < length_of(tokens); i += LANES)
                top = maximum(top, nan_as_infinity(load(x + i)));
            // Any segment's k-th best is a floor for all of them. A lost update only leaves it lower.
            const float largest = largest_of(top),
                        floor = atomic_load_explicit(&list->floors[row], memory_order_relaxed);
            if (largest >= floor) {
                Candidate *best = list->candidates + (row * SEGMENTS + segment) * top_k;
                offer_from(best, top_k, floor, x, tokens);
                if (best[top_k - 1].logit > floor)
                    atomic_store_explicit(&list->floors[row], best[top_k - 1].logit, memory_order_relaxed);
            }
            if (list->logsumexp)
                add_to_sum(head, state, x, length_of(tokens), capped(head, largest));
        }
    }
    for (int64_t row = rows.start; list->logsumexp && row < rows.stop; row++)
        list->partial[row * SEGMENTS + segment] =
            scans[row - rows.start].largest + logf(sum_of(scans[row - rows.start].sum));
}

static void merge(const void *head, const Call *call, int64_t row, int64_t thread) {
    const TopK *list = &call->top;
    Candidate *best = list->candidates + row * SEGMENTS * list->top_k;
    for (int64_t i = list->top_k; i < SEGMENTS * list->top_k; i++)
        offer(best, list->top_k, best[i]);
    write_best(head, list, row, best);
    list->floors[row] = -INFINITY; // for the next call
    if (!list->logsumexp)
        return;
    float total = -INFINITY;
    for (int64_t segment = 0; segment < SEGMENTS; segment++)
        total = log_add(total, list->partial[row * SEGMENTS + segment]);
    write_logsumexp(list, row, total);
}

typedef struct {
    float input, rounding;
} InputNorms;

static InputNorms input_norms(const Head *head, const Call *call, int64_t row) {
    const float *x = row_at(call, row, head->linear.input);
    const int64_t size = head->sketch->inputs;
    const Quantization quantization = call->quantizations[row];
    Floats squares = splat(0), errors = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        Floats values = load_up_to(x + i, size - i);
        Floats error = values - to_floats(nearest(values / quantization.scale)) * quantization.scale;
        squares += values * values, errors += error * error;
    }
    return (InputNorms){sqrtf(sum_of(squares)), sqrtf(sum_of(errors))};
}

static void screen(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Head *head = arguments;
    const Range rows = part_of(rows_of(call, TOKENS), task / SEGMENTS, row_parts(call));
    const Range panels = segment_panels(head, task % SEGMENTS);
    Linear estimate = head->linear;
    estimate.matrix = head->sketch;
    _Alignas(64) float logits[BLOCK_ROWS][BLOCK];
    InputNorms norms[BLOCK_ROWS];
    for (int64_t row = rows.start; row < rows.stop; row++)
        norms[row - rows.start] = input_norms(head, call, row);
    for (int64_t first = panels.start; first < panels.stop; first += BLOCK_PANELS) {
        const Range block = {first, least(first + BLOCK_PANELS, panels.stop)};
        linear_block(&estimate, call, rows, block, logits);
        for (int64_t row = 0; row < length_of(rows); row++)
            for (int64_t panel = block.start; panel < block.stop; panel++) {
                Floats top = splat(-INFINITY);
                for (int64_t token = panel * PANEL; token < (panel + 1) * PANEL; token += LANES) {
                    Floats margin = load(head->weight_errors + token) * norms[row].input +
                                    load(head->weight_norms + token) * norms[row].rounding;
                    top = maximum(top, nan_as_infinity(load(logits[row] + token - first * PANEL) + margin));
                }
                call->top.partial[(rows.start + row) * panels_of(head->sketch) + panel] = largest_of(top);
            }
    }
}

static void rescore_panel(const Head *head, const Call *call, int64_t row, int64_t panel, float *bounds,
                          Candidate *best) {
    const TopK *list = &call->top;
    const Range tokens = {panel * PANEL, (panel + 1) * PANEL};
    float logits[1][BLOCK];
    linear_block(&head->linear, call, (Range){row, row + 1}, (Range){panel, panel + 1}, logits);
    set_aside(head, list, row, 0, logits[0], tokens);
    offer_from(best, list->top_k, best[list->top_k - 1].logit, logits[0], tokens);
    bounds[panel] = NAN; // done
}

static void rescore(const void *arguments, const Call *call, int64_t row, int64_t thread) {
    const Head *head = arguments;
    const TopK *list = &call->top;
    const int64_t panels = panels_of(head->sketch), *named = list->ids + row * columns_of(list);
    float *bounds = list->partial + row * panels;
    Candidate *best = list->candidates + row * SEGMENTS * list->top_k;
    clear(best, list->top_k);
    for (int64_t i = 0; i < list->named && named[i] >= 0; i++)
        if (!isnan(bounds[named[i] / PANEL]))
            rescore_panel(head, call, row, named[i] / PANEL, bounds, best);
    // The likeliest panel goes first, so that its logits rule out most of the others.
    int64_t likeliest = -1;
    float highest = -INFINITY;
    for (int64_t panel = 0; panel < panels; panel++)
        if (bounds[panel] > highest)
            likeliest = panel, highest = bounds[panel];
    if (likeliest >= 0)
        rescore_panel(head, call, row, likeliest, bounds, best);
    for (int64_t panel = 0; panel < panels; panel++)
        if (bounds[panel] >= best[list->top_k - 1].logit)
            rescore_panel(head, call, row, panel, bounds, best);
    write_best(head, list, row, best);
}

const Kernel scan_kernel = {count_segments, scan}, merge_kernel = {count_rows, merge},
             screen_kernel = {count_segments, screen}, rescore_kernel = {count_rows, rescore};
