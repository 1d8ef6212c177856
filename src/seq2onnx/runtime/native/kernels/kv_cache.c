// Storing new keys and values.
#include "kv_cache.h"

enum { LARGEST_FLOAT16 = 65504 };

INLINE void store_as(int64_t format, uint8_t *to, Floats x) {
    if (format == FLOAT32)
        store(to, x);
    else if (format == SCALED_BYTES)
        store_bytes(to, nearest(x) & 255);
    else
        store_float16(to, minimum(splat(LARGEST_FLOAT16), maximum(splat(-LARGEST_FLOAT16), x)));
}

// A head's vector, padded with zeros, in pieces of PANEL that lie `piece_stride` bytes apart.
INLINE void store_vector(const KvCache *cache, const float *x, uint8_t *to, int64_t piece_stride) {
    for (int64_t i = 0; i < round_up(cache->head_size, PANEL); i += LANES) {
        Floats values = i < cache->head_size ? load_up_to(x + i, cache->head_size - i) : splat(0);
        store_as(cache->format, to + i / PANEL * piece_stride + i % PANEL * float_bytes(cache->format),
                 values);
    }
}

static void store_in_slots(const StoreKv *new, const Call *call, int64_t source) {
    const KvCache *cache = &new->cache;
    const Span *span = span_of(call, TOKENS, source);
    const int64_t line = PANEL * float_bytes(cache->format);
    for (int64_t row = span->first_row; row < span->first_row + span->rows; row++) {
        uint8_t *slot = slots_of(call, row)[position_of(call, source, row)];
        for (int64_t head = 0; head < cache->heads; head++) {
            uint8_t *key = slot + slot_offset(cache, head);
            store_vector(cache, row_at(call, row, new->keys + head * cache->head_size), key, line);
            store_vector(cache, row_at(call, row, new->values + head * cache->head_size),
                         key + vector_bytes(cache), line);
        }
    }
}

// Divides each channel of a head's keys or values, in place, by the scale that fits it into a byte.
static void scale_channels(const Call *call, const Span *span, int64_t column, int64_t size, float *scales) {
    for (int64_t i = 0; i < size; i += LANES) {
        Floats largest = splat(1e-30f), poison = splat(0); // which is NaN once any value is not finite
        for (int64_t row = span->first_row; row < span->first_row + span->rows; row++) {
            const Floats x = load_up_to(row_at(call, row, column + i), size - i);
            largest = maximum(largest, absolute(x)), poison += x * 0;
        }
        store(scales + i, largest / 127 + poison);
        const Floats inverse = 127 / largest;
        for (int64_t row = span->first_row; row < span->first_row + span->rows; row++) {
            float *x = row_at(call, row, column + i);
            store_up_to(x, load_up_to(x, size - i) * inverse, size - i);
        }
    }
}

static void pack_head(const StoreKv *new, const Call *call, const Span *span, int64_t head) {
    const KvCache *cache = &new->cache;
    const PackedHead packed = packed_head(cache, span, head);
    const int64_t size = cache->head_size, element = float_bytes(cache->format);
    if (cache->format == SCALED_BYTES) {
        scale_channels(call, span, new->keys + head * size, size, packed.key_scales);
        scale_channels(call, span, new->values + head * size, size, packed.value_scales);
    }
    for (int64_t token = 0; token < span->rows; token++) {
        const float *value = row_at(call, span->first_row + token, new->values + head * size);
        store_vector(cache, value, packed.values.panels + token * PANEL * element, packed.values.panel_bytes);
    }
    for (int64_t first = 0; first < round_up(span->rows, PANEL); first += LANES) {
        const float *keys[LANES]; // the last token stands in for those past the end, whose scores are dropped
        for (int lane = 0; lane < LANES; lane++)
            keys[lane] =
                row_at(call, span->first_row + least(first + lane, span->rows - 1), new->keys + head * size);
        uint8_t *to = packed.keys.panels + first / PANEL * packed.keys.panel_bytes + first % PANEL * element;
        for (int64_t i = 0; i < size; i++) {
            Floats column = {0};
            UNROLLED_FOR (lane, LANES)
                column[lane] = keys[lane][i];
            store_as(cache->format, to + i * PANEL * element, column);
        }
    }
}

static int64_t count_tasks(const void *arguments, const Call *call) {
    const KvCache *cache = &((const StoreKv *)arguments)->cache;
    return call->sources * (cache->set == PAGED ? 1 : cache->heads);
}

static void run_store(const void *arguments, const Call *call, int64_t task, int64_t thread) {
    const StoreKv *new = arguments;
    assert(most(new->keys, new->values) + new->cache.heads * new->cache.head_size <= call->stride);
    assert(new->cache.set != PAGED || new->cache.format != SCALED_BYTES);
    if (new->cache.set == PAGED)
        store_in_slots(new, call, task);
    else
        pack_head(new, call, span_of(call, new->cache.set, task / new->cache.heads), task % new->cache.heads);
}

const Kernel store_kv_kernel = {count_tasks, run_store};
