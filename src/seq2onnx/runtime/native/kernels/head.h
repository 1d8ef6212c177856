// What the output head's kernels share: a row's top-k, and how the vocabulary is cut into tasks.
#pragma once

#include "kernels.h"

INLINE int64_t columns_of(const TopK *list) { return list->named + list->top_k; }

static inline void clear(Candidate *best, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        best[i] = (Candidate){-1, -INFINITY};
}

// Of equal logits the lower id wins, so the order of the offers does not matter. NaN wins, so that it is
// seen.
INLINE bool beats(Candidate a, Candidate b) {
    return isnan(a.logit) || a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

INLINE Floats nan_as_infinity(Floats x) { return choose(x != x, splat(INFINITY), x); }

static inline void offer(Candidate *best, int64_t count, Candidate candidate) {
    if (!beats(candidate, best[count - 1]))
        return;
    int64_t place = count - 1;
    for (; place > 0 && beats(candidate, best[place - 1]); place--)
        best[place] = best[place - 1];
    best[place] = candidate;
}

INLINE float capped(const Head *head, float logit) { return soft_cap(splat(logit), head->linear.cap)[0]; }

static inline void write_best(const Head *head, const TopK *list, int64_t row, const Candidate *best) {
    int64_t *ids = list->ids + row * columns_of(list);
    float *logits = list->logits + row * columns_of(list);
    assert(list->top_k > 0);
    for (int64_t i = 0; i < list->named; i++) {
        assert(ids[i] < head->linear.matrix->outputs && (i == 0 || ids[i] < 0 || ids[i - 1] < ids[i]));
        logits[i] = ids[i] < 0 ? -INFINITY : capped(head, logits[i]);
    }
    for (int64_t i = 0; i < list->top_k; i++) {
        ids[list->named + i] = best[i].id;
        logits[list->named + i] = isnan(best[0].logit) || best[0].id < 0 ? NAN : capped(head, best[i].logit);
    }
}

static inline float log_add(float a, float b) {
    return a == -INFINITY   ? b
           : b == -INFINITY ? a
           : a > b          ? a + log1pf(expf(b - a))
                            : b + log1pf(expf(a - b));
}

// Call it after write_best, which finishes the named tokens' logits.
static inline void write_logsumexp(const TopK *list, int64_t row, float unnamed) {
    float total = list->logsumexp[2 * row + 1] = unnamed;
    for (int64_t i = 0; i < list->named; i++)
        total = log_add(total, list->logits[row * columns_of(list) + i]);
    list->logsumexp[2 * row] = total;
}

static inline int64_t row_parts(const Call *call) {
    return divide_up(length_of(rows_of(call, TOKENS)), BLOCK_ROWS);
}
static inline int64_t count_segments(const void *head, const Call *call) {
    return row_parts(call) * SEGMENTS;
}
static inline int64_t count_rows(const void *head, const Call *call) {
    return length_of(rows_of(call, TOKENS));
}

static inline Range vocabulary_part(const Head *head, int64_t part, int64_t parts) {
    Range blocks = part_of((Range){0, divide_up(head->linear.matrix->outputs, BLOCK)}, part, parts);
    return (Range){blocks.start * BLOCK_PANELS,
                   least(blocks.stop * BLOCK_PANELS, panels_of(head->linear.matrix))};
}

// The same parts for any number of threads, so that the logsumexp is always added up in one order.
static inline Range segment_panels(const Head *head, int64_t segment) {
    return vocabulary_part(head, segment, SEGMENTS);
}
