// Attention, for a few queries of one source at a time, so that its memory is linear in the length.
#include "kv_cache.h"

enum { USUAL_HEAD_SIZE = 64 };

typedef struct {
    const Call *call;
    int64_t source, head, kv_head;
    Range rows;
    int64_t queries; // the column of this head's
    int64_t stride;  // of the scores
    float *scratch;  // each row holds a head's output, then each part's scores
} Chunk;

// Where a query stands among the keys.
static int64_t query_position(const Chunk *chunk, const Keys *keys, int64_t row) {
    if (keys->cache.set == PAGED)
        return position_of(chunk->call, chunk->source, row);
    int64_t token = row - span_of(chunk->call, TOKENS, chunk->source)->first_row;
    if (keys->cache.set != SUMMARIES)
        return token;
    return least(token / keys->block_size, span_of(chunk->call, SUMMARIES, chunk->source)->rows - 1);
}

static Range visible_keys(const Chunk *chunk, const Keys *keys, int64_t position) {
    int64_t set = keys->cache.set,
            count = set == PAGED ? position + 1 : span_of(chunk->call, set, chunk->source)->rows;
    if (keys->behind < 0)
        return (Range){0, count};
    return (Range){most(0, position - keys->behind), least(count, position + keys->ahead + 1)};
}

// The keys that any of the chunk's queries sees, from the start of a panel.
static Range chunk_keys(const Chunk *chunk, const Keys *keys) {
    Range first = visible_keys(chunk, keys, query_position(chunk, keys, chunk->rows.start));
    Range last = visible_keys(chunk, keys, query_position(chunk, keys, chunk->rows.stop - 1));
    return (Range){first.start / PANEL * PANEL, last.stop};
}

// Slots lie far apart, so the processor cannot guess them. So each read
// of a key or a value asks for the same part of the next head's.
INLINE void prefetch_next_head(const uint8_t *part, int64_t head_bytes, int64_t bytes) {
    UNROLLED for (int64_t i = 0; i < bytes; i += 64) prefetch(part, 2 * head_bytes + i);
}

// The callers pass constants where they can, so that these loops unroll.
INLINE void score_slots(const int64_t format, const int64_t size, const Chunk *chunk, const KvCache *cache,
                        Range keys, float *scores) {
    const int64_t offset = slot_offset(cache, chunk->kv_head), element = float_bytes(format);
    for (int64_t row = chunk->rows.start; row < chunk->rows.stop; row++, scores += chunk->stride) {
        const float *query = row_at(chunk->call, row, chunk->queries);
        uint8_t *const *slots = slots_of(chunk->call, row);
        for (int64_t key = keys.start; key < keys.stop; key++) {
            const uint8_t *vector = slots[key] + offset;
            prefetch_next_head(vector, round_up(size, PANEL) * element, size * element);
            Floats sum = splat(0);
            UNROLLED for (int64_t i = 0; i < size; i += LANES) sum =
                multiply_add(load_up_to(query + i, size - i), load_as(format, vector + i * element), sum);
            scores[key - keys.start] = sum_of(sum);
        }
    }
}

INLINE void mix_slots(const int64_t format, const int width, const Chunk *chunk, const KvCache *cache,
                      Range keys, const float *weights, float *output) {
    const int64_t head_bytes = vector_bytes(cache), offset = slot_offset(cache, chunk->kv_head) + head_bytes;
    for (int64_t row = chunk->rows.start; row < chunk->rows.stop; row++) {
        uint8_t *const *slots = slots_of(chunk->call, row);
        for (int64_t start = 0; start < cache->head_size; start += width) {
            Floats sums[USUAL_HEAD_SIZE / LANES];
            UNROLLED_FOR (v, width / LANES)
                sums[v] = splat(0);
            for (int64_t key = keys.start; key < keys.stop; key++) {
                const Floats weight = splat(weights[key - keys.start]);
                const uint8_t *value = slots[key] + offset + start * float_bytes(format);
                prefetch_next_head(value, head_bytes, width * float_bytes(format));
                UNROLLED_FOR (v, width / LANES) {
                    sums[v] = multiply_add(weight, load_as(format, value + v * LANES * float_bytes(format)),
                                           sums[v]);
                }
            }
            UNROLLED_FOR (v, width / LANES)
                store(output + start + v * LANES, sums[v]);
        }
        weights += chunk->stride, output += chunk->stride;
    }
}

// Multiplies each channel of the chunk's vectors by its scale, into the start of the scratch rows.
static void apply_scales(const Chunk *chunk, const float *x, int64_t stride, const float *scales,
                         int64_t size) {
    for (int64_t row = 0; row < length_of(chunk->rows); row++)
        for (int64_t i = 0; i < size; i += LANES)
            store(chunk->scratch + row * chunk->stride + i,
                  load_up_to(x + row * stride + i, size - i) * load(scales + i));
}

static void score(const Chunk *chunk, const KvCache *cache, Range keys, float *scores) {
    if (cache->set != PAGED) {
        const PackedHead packed =
            packed_head(cache, span_of(chunk->call, cache->set, chunk->source), chunk->kv_head);
        Rows queries = {row_at(chunk->call, chunk->rows.start, chunk->queries), chunk->call->stride * 4,
                        NULL};
        if (cache->format == SCALED_BYTES) {
            apply_scales(chunk, queries.values, chunk->call->stride, packed.key_scales, cache->head_size);
            queries = (Rows){chunk->scratch, chunk->stride * 4, NULL};
        }
        Range panels = {keys.start / PANEL, divide_up(keys.stop, PANEL)};
        multiply(queries, length_of(chunk->rows), &packed.keys, panels, scores, chunk->stride);
    } else if (cache->head_size != USUAL_HEAD_SIZE) {
        score_slots(cache->format, cache->head_size, chunk, cache, keys, scores);
    } else if (cache->format == FLOAT32) {
        score_slots(FLOAT32, USUAL_HEAD_SIZE, chunk, cache, keys, scores);
    } else {
        score_slots(FLOAT16, USUAL_HEAD_SIZE, chunk, cache, keys, scores);
    }
}

static void mix(const Chunk *chunk, const KvCache *cache, Range keys, const float *weights) {
    float *output = chunk->scratch;
    if (cache->set != PAGED) {
        PackedHead packed =
            packed_head(cache, span_of(chunk->call, cache->set, chunk->source), chunk->kv_head);
        packed.values.panels += keys.start * PANEL * float_bytes(cache->format);
        packed.values.inputs = length_of(keys);
        Rows input = {weights, chunk->stride * 4, NULL};
        multiply(input, length_of(chunk->rows), &packed.values, (Range){0, panels_of(&packed.values)}, output,
                 chunk->stride);
        if (cache->format == SCALED_BYTES)
            apply_scales(chunk, output, chunk->stride, packed.value_scales, cache->head_size);
    } else if (cache->head_size % USUAL_HEAD_SIZE) {
        mix_slots(cache->format, PANEL, chunk, cache, keys, weights, output);
    } else if (cache->format == FLOAT32) {
        mix_slots(FLOAT32, USUAL_HEAD_SIZE, chunk, cache, keys, weights, output);
    } else {
        mix_slots(FLOAT16, USUAL_HEAD_SIZE, chunk, cache, keys, weights, output);
    }
}

// Scales and caps one query's scores, adds their bias and hides the keys that it cannot see.
static void adjust_scores(const Chunk *chunk, const Keys *part, Range keys, int64_t row, float scale,
                          float cap, float *scores) {
    const int64_t position = query_position(chunk, part, row), reach = part->max_distance + PANEL;
    const Range visible = visible_keys(chunk, part, position);
    for (int64_t key = keys.start; key < round_up(keys.stop, PANEL); key += LANES, scores += LANES) {
        Floats x = soft_cap(load(scores) * scale, cap);
        if (part->bias) {
            int64_t offset = most(-reach, least(key - position, part->max_distance));
            x += load(part->bias + chunk->head * (2 * reach + 1) + reach + offset);
        }
        Ints index = lane_numbers() + (int32_t)key;
        store(scores, choose((index >= (int32_t)visible.start) & (index < (int32_t)visible.stop), x,
                             splat(-INFINITY)));
    }
}

// Leaves the weights unnormalized, and returns their sum.
static float softmax(float *scores, int64_t count) {
    Floats largest = splat(-INFINITY), sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        largest = maximum(largest, load(scores + i));
    const float shift = largest_of(largest);
    for (int64_t i = 0; i < count; i += LANES) {
        store(scores + i, exponential(load(scores + i) - shift));
        sum += load(scores + i);
    }
    return sum_of(sum);
}

// Copies out the chunk's weights on the source's tokens, if the call asks for this head's.
static void record(const Attention *attention, const Chunk *chunk, Range keys, const float *weights,
                   const float *sums) {
    const Recording *recording = &chunk->call->recording;
    const int64_t place = recording->places[attention->first_head + chunk->head];
    assert(place < recording->heads && keys.start == 0 && keys.stop <= recording->tokens);
    for (int64_t row = 0; place >= 0 && row < length_of(chunk->rows); row++) {
        float *output =
            recording->weights + ((chunk->rows.start + row) * recording->heads + place) * recording->tokens;
        for (int64_t i = 0; i < keys.stop; i += LANES)
            store_up_to(output + i, load(weights + row * chunk->stride + i) * (1 / sums[row]), keys.stop - i);
    }
}

static void attend(const Attention *attention, const Chunk *chunk) {
    float *scratch = chunk->scratch;
    const int64_t size = attention->keys[0].cache.head_size, rows = length_of(chunk->rows);
    float *scores[3] = {scratch + round_up(size, PANEL)}, sums[QUERY_ROWS];
    Range keys[2];
    for (int64_t i = 0; i < attention->parts; i++) {
        const Keys *part = &attention->keys[i];
        keys[i] = chunk_keys(chunk, part);
        scores[i + 1] = scores[i] + round_up(length_of(keys[i]), PANEL);
        assert(scores[i + 1] - scratch <= chunk->stride);
        score(chunk, &part->cache, keys[i], scores[i]);
        for (int64_t row = 0; row < rows; row++)
            adjust_scores(chunk, part, keys[i], chunk->rows.start + row, attention->scale, attention->cap,
                          scores[i] + row * chunk->stride);
    }
    for (int64_t row = 0; row < rows; row++)
        sums[row] = softmax(scores[0] + row * chunk->stride, scores[attention->parts] - scores[0]);
    for (int64_t part = 0; part < attention->parts; part++) {
        if (chunk->call->recording.weights && attention->keys[part].cache.set == SOURCE)
            record(attention, chunk, keys[part], scores[part], sums);
        mix(chunk, &attention->keys[part].cache, keys[part], scores[part]);
        for (int64_t row = 0; row < rows; row++) {
            float *output =
                row_at(chunk->call, chunk->rows.start + row, attention->output + chunk->head * size);
            for (int64_t i = 0; i < size; i += LANES) {
                Floats y = load(scratch + row * chunk->stride + i) * (1 / sums[row]);
                store_up_to(output + i, part ? y + load_up_to(output + i, size - i) : y, size - i);
            }
        }
    }
}

// A task takes neighbouring heads, whose keys lie side by side, unless that would leave threads idle.
static int64_t head_parts(const Attention *attention, const Call *call) {
    int64_t wanted = span_of(call, TOKENS, 0)->rows > QUERY_ROWS ? 8 * call->threads : call->threads;
    return least(attention->heads, divide_up(wanted, call->sources));
}

static int64_t count_tasks(const void *attention, const Call *call) {
    return call->sources * head_parts(attention, call);
}

static void run_attention(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const Attention *attention = arguments;
    const KvCache *cache = &attention->keys[0].cache;
    assert(attention->parts <= 2 && attention->heads % cache->heads == 0 && thread < call->threads);
    const int64_t parts = head_parts(attention, call), source = task / parts;
    const Range heads = part_of((Range){0, attention->heads}, task % parts, parts);
    const Span *span = span_of(call, TOKENS, source);
    const int64_t stop = span->first_row + span->rows, group = attention->heads / cache->heads;
    for (int64_t head = heads.start; head < heads.stop; head++) {
        for (int64_t row = span->first_row; row < stop; row += QUERY_ROWS) {
            Range rows = {row, least(row + QUERY_ROWS, stop)};
            Chunk chunk = {call,
                           source,
                           head,
                           head / group,
                           rows,
                           attention->queries + head * cache->head_size,
                           call->scratch_stride,
                           call->scratch + thread * QUERY_ROWS * call->scratch_stride};
            attend(attention, &chunk);
        }
    }
}

const Kernel attention_kernel = {count_tasks, run_attention};
