// The output head, as the top-k of each row. No row of logits is ever written.
//
// Scanning computes every logit, and keeps the best and the logsumexp. Screening reads only a low-precision
// sketch of the head, which bounds each panel's logits, and then computes the panels that could hold the
// best. For a logsumexp, it goes on to compute the panels that weigh most, and takes the rest from the
// sketch. A soft cap keeps the order, so both rank plain logits and cap only those that they report or sum.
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

// What a row's estimates take from its input: two norms for their margins, and its product with the centre.
typedef struct {
    float norm, rounding, shift;
} SketchInput;

static SketchInput sketch_input(const Head *head, const Call *call, int64_t row) {
    const float *x = row_at(call, row, head->linear.input);
    const int64_t size = head->sketch->inputs;
    const float step = call->quantizations[row].scale;
    Floats squares = splat(0), errors = splat(0), shift = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        const Floats plain = load_up_to(x + i, size - i),
                     values = plain * load_up_to(head->spreads + i, size - i);
        const Floats error = values - to_floats(nearest(values / step)) * step;
        squares += values * values, errors += error * error;
        shift += plain * load_up_to(head->centre + i, size - i);
    }
    return (SketchInput){sqrtf(sum_of(squares)), sqrtf(sum_of(errors)),
                         isfinite(sum_of(shift)) ? sum_of(shift) : INFINITY};
}

// What screening knows about each of a row's panels.
typedef struct {
    float *bounds; // on its logits, or NaN once they are computed
    float *sums;   // of exp(logit - bound), and after rescoring of exp(logit - the row's best)
} Screened;

INLINE Screened screened_row(const Head *head, const Call *call, int64_t row) {
    float *bounds = call->top.partial + 2 * row * panels_of(head->sketch);
    return (Screened){bounds, bounds + panels_of(head->sketch)};
}

// For x up to 0, within 1e-5 of exp(x) and at half its cost. It never falls below 1e-38.
INLINE Floats rough_exponential(Floats x) {
    const Floats power = maximum(x * 1.44269504f, splat(-125)), rounded = power + ROUNDER;
    const Floats rest = power - (rounded - ROUNDER);
    static const float coefficients[] = {0.0559063f, 0.2402415f, 0.6931242f, 1};
    Floats series = splat(0.0095829f);
    UNROLLED_FOR (i, 4)
        series = multiply_add(series, rest, splat(coefficients[i]));
    return (Floats)((Words)series + ((Words)rounded << 23));
}

// Bounds the logits of some panels of one row, and sums their estimates if a logsumexp is asked for.
INLINE void bound_panels(const Head *head, const Call *call, int64_t row, SketchInput input, int64_t first,
                         const float *estimates, const int count, const float cap) {
    enum { VECTORS = PANEL / LANES };
    const float *errors = head->weight_errors + first * PANEL, *norms = head->weight_norms + first * PANEL;
    const Screened screened = screened_row(head, call, row);
    float bounds[BLOCK_PANELS];
    UNROLLED_FOR (panel, count) {
        Floats top = splat(-INFINITY);
        UNROLLED_FOR (v, VECTORS) {
            const int at = panel * PANEL + v * LANES;
            Floats bound = multiply_add(load(errors + at), splat(input.norm), load(estimates + at));
            top = maximum(top, nan_as_infinity(multiply_add(load(norms + at), splat(input.rounding), bound)));
        }
        screened.bounds[first + panel] = bounds[panel] = largest_of(top) + input.shift;
    }
    if (!call->top.logsumexp)
        return;
    UNROLLED_FOR (panel, count) {
        Floats sum = splat(0);
        UNROLLED_FOR (v, VECTORS) {
            const Floats estimate = load(estimates + panel * PANEL + v * LANES) + input.shift;
            sum += rough_exponential(soft_cap(estimate, cap) - soft_cap(splat(bounds[panel]), cap));
        }
        screened.sums[first + panel] = sum_of(sum);
    }
}

// Each task starts by reading all its rows' inputs, so there are only as many as an even finish needs.
static int64_t screen_parts(const Call *call) { return 6 * call->threads; }
static int64_t count_screens(const void *head, const Call *call) {
    return row_parts(call) * screen_parts(call);
}

static void screen(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Head *head = arguments;
    const int64_t parts = screen_parts(call);
    const Range rows = part_of(rows_of(call, TOKENS), task / parts, row_parts(call));
    const Range panels = vocabulary_part(head, task % parts, parts);
    Linear estimate = head->linear;
    estimate.matrix = head->sketch;
    _Alignas(64) float logits[BLOCK_ROWS][BLOCK];
    SketchInput inputs[BLOCK_ROWS];
    for (int64_t row = rows.start; row < rows.stop; row++)
        inputs[row - rows.start] = sketch_input(head, call, row);
    for (int64_t first = panels.start; first < panels.stop; first += BLOCK_PANELS) {
        const Range block = {first, least(first + BLOCK_PANELS, panels.stop)};
        linear_block(&estimate, call, rows, block, logits);
        for (int64_t i = 0; i < length_of(rows); i++)
            if (length_of(block) == BLOCK_PANELS && estimate.cap == 0) // the usual case gets code of its own
                bound_panels(head, call, rows.start + i, inputs[i], first, logits[i], BLOCK_PANELS, 0);
            else
                for (int64_t panel = first; panel < block.stop; panel++)
                    bound_panels(head, call, rows.start + i, inputs[i], panel,
                                 logits[i] + (panel - first) * PANEL, 1, estimate.cap);
    }
}

// Computes a panel for one row. Its unnamed logits go to the top-k, and to the sum if there is one.
static void rescore_panel(const Head *head, const Call *call, int64_t row, int64_t panel, Candidate *best,
                          RowScan *state) {
    const TopK *list = &call->top;
    const Range tokens = {panel * PANEL, (panel + 1) * PANEL};
    float logits[1][BLOCK];
    linear_block(&head->linear, call, (Range){row, row + 1}, (Range){panel, panel + 1}, logits);
    set_aside(head, list, row, 0, logits[0], tokens);
    offer_from(best, list->top_k, best[list->top_k - 1].logit, logits[0], tokens);
    if (list->logsumexp)
        add_to_sum(head, state, logits[0], PANEL, capped(head, best[0].logit));
    screened_row(head, call, row).bounds[panel] = NAN;
}

// Tokens that could have this probability enter the logsumexp exactly, and the others by their estimates.
static const float LEAST_EXACT_PROBABILITY = 1e-4f;

// Scales the estimated sums to the row's best logit, and sets the floor from which `refine` computes a panel.
static void weigh_estimates(const Head *head, const Call *call, int64_t row, const RowScan *computed) {
    const Screened screened = screened_row(head, call, row);
    const int64_t panels = panels_of(head->sketch);
    Floats total = computed->sum;
    for (int64_t i = 0; i < panels; i += LANES) {
        const Floats bounds = soft_cap(load_up_to(screened.bounds + i, panels - i), head->linear.cap);
        Floats sums = load_up_to(screened.sums + i, panels - i) * exponential(bounds - computed->largest);
        sums = choose(bounds > -INFINITY, sums, splat(0)); // which leaves out the computed panels too
        store_up_to(screened.bounds + i, bounds, panels - i);
        store_up_to(screened.sums + i, sums, panels - i);
        total += sums;
    }
    call->top.floors[row] = computed->largest + logf(sum_of(total) * LEAST_EXACT_PROBABILITY);
    // These two wait in the logsumexp's place until `add_up` replaces them.
    call->top.logsumexp[2 * row] = computed->largest,
                            call->top.logsumexp[2 * row + 1] = sum_of(computed->sum);
}

static void rescore(const void *arguments, const Call *call, int64_t row, int64_t thread) {
    const Head *head = arguments;
    const TopK *list = &call->top;
    const int64_t panels = panels_of(head->sketch), *named = list->ids + row * columns_of(list);
    const float *bounds = screened_row(head, call, row).bounds;
    Candidate *best = list->candidates + row * SEGMENTS * list->top_k;
    RowScan computed = {splat(0), -INFINITY, 0};
    clear(best, list->top_k);
    for (int64_t i = 0; i < list->named && named[i] >= 0; i++)
        if (!isnan(bounds[named[i] / PANEL]))
            rescore_panel(head, call, row, named[i] / PANEL, best, &computed);
    if (list->logsumexp && !isnan(bounds[panels - 1])) // its estimated sum includes the padding
        rescore_panel(head, call, row, panels - 1, best, &computed);
    // The likeliest panels go first, so that their logits rule out most of the others.
    Candidate *likeliest = best + list->top_k;
    clear(likeliest, list->top_k);
    for (int64_t panel = 0; panel < panels; panel++)
        if (bounds[panel] > likeliest[list->top_k - 1].logit)
            offer(likeliest, list->top_k, (Candidate){panel, bounds[panel]});
    for (int64_t i = 0; i < list->top_k && likeliest[i].id >= 0; i++)
        rescore_panel(head, call, row, likeliest[i].id, best, &computed);
    for (int64_t panel = 0; panel < panels; panel++)
        if (bounds[panel] >= best[list->top_k - 1].logit)
            rescore_panel(head, call, row, panel, best, &computed);
    write_best(head, list, row, best);
    if (list->logsumexp)
        weigh_estimates(head, call, row, &computed);
}

enum { GATHERED_FLOATS = 12288 };

INLINE float sum_panel(const Head *head, const float *logits, float reference) {
    Floats sum = splat(0);
    UNROLLED_FOR (v, PANEL / LANES)
        sum += exponential(soft_cap(load(logits + v * LANES), head->linear.cap) - reference);
    return sum_of(sum);
}

// Makes a panel's sum exact for some rows, whose inputs are gathered so that they can share a tile.
static void refine_panel(const Head *head, const Call *call, int64_t panel, const int64_t *rows,
                         int64_t count) {
    const Linear *linear = &head->linear;
    const int64_t size = linear->matrix->inputs, at_once = most(1, GATHERED_FLOATS / size);
    _Alignas(64) float gathered[GATHERED_FLOATS], logits[BLOCK_ROWS][PANEL];
    for (int64_t first = 0; first < count; first += at_once) {
        const int64_t part = least(at_once, count - first);
        for (int64_t i = 0; part > 1 && i < part; i++)
            memcpy(gathered + i * size, row_at(call, rows[first + i], linear->input), (size_t)size * 4);
        const Rows input = {part > 1 ? gathered : row_at(call, rows[first], linear->input), size * 4, NULL};
        multiply(input, part, linear->matrix, (Range){panel, panel + 1}, logits[first], PANEL);
    }
    for (int64_t i = 0; i < count; i++) {
        for (int64_t j = 0; linear->bias && j < PANEL; j++)
            logits[i][j] += linear->bias[panel * PANEL + j];
        screened_row(head, call, rows[i]).sums[panel] =
            sum_panel(head, logits[i], call->top.logsumexp[2 * rows[i]]);
    }
}

static void refine(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Head *head = arguments;
    const Range rows = part_of(rows_of(call, TOKENS), task / SEGMENTS, row_parts(call));
    const Range panels = segment_panels(head, task % SEGMENTS);
    assert(head->linear.matrix->format < INT8);
    for (int64_t panel = panels.start; panel < panels.stop; panel++) {
        int64_t wanting[BLOCK_ROWS], count = 0;
        for (int64_t row = rows.start; row < rows.stop; row++) {
            wanting[count] = row;
            count += screened_row(head, call, row).bounds[panel] >= call->top.floors[row];
        }
        refine_panel(head, call, panel, wanting, count);
    }
}

static void add_up(const void *head, const Call *call, int64_t row, int64_t thread) {
    const TopK *list = &call->top;
    const int64_t panels = panels_of(((const Head *)head)->sketch);
    const float *sums = screened_row(head, call, row).sums;
    Floats total = splat(0);
    for (int64_t i = 0; i < panels; i += LANES)
        total += load_up_to(sums + i, panels - i);
    write_logsumexp(list, row, list->logsumexp[2 * row] + logf(list->logsumexp[2 * row + 1] + sum_of(total)));
    list->floors[row] = -INFINITY; // for the next call
}

const Kernel scan_kernel = {count_segments, scan}, merge_kernel = {count_rows, merge},
             screen_kernel = {count_screens, screen}, rescore_kernel = {count_rows, rescore},
             refine_kernel = {count_segments, refine}, add_up_kernel = {count_rows, add_up};
