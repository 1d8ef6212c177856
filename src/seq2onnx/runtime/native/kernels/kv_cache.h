// How keys and values are laid out.
//
// A source's tokens arrive all at once, so each head packs them as two matrices, and attention is two
// matmuls. The decoder's arrive one by one and are shared between beams, so each token has a slot of its own.
#pragma once

#include "kernels.h"

typedef struct {
    Matrix keys;                      // from a query to a score for each token
    Matrix values;                    // from a weight for each token to the head's output
    float *key_scales, *value_scales; // for SCALED_BYTES, one for each of the head's channels
} PackedHead;

INLINE int64_t vector_bytes(const KvCache *cache) {
    return round_up(cache->head_size, PANEL) * float_bytes(cache->format);
}

INLINE PackedHead packed_head(const KvCache *cache, const Span *span, int64_t head) {
    const int64_t size = cache->head_size, tokens = span->rows, line = PANEL * float_bytes(cache->format);
    const int64_t key_bytes = divide_up(tokens, PANEL) * size * line;
    const int64_t scales = cache->format == SCALED_BYTES ? round_up(size, PANEL) : 0;
    const int64_t head_bytes = 2 * scales * 4 + key_bytes + tokens * vector_bytes(cache);
    float *first_scale = (float *)(span->kv + (cache->layer * cache->heads + head) * head_bytes);
    uint8_t *start = (uint8_t *)(first_scale + 2 * scales);
    return (PackedHead){
        {.format = cache->format,
         .inputs = size,
         .outputs = tokens,
         .panel_bytes = size * line,
         .panels = start},
        {.format = cache->format,
         .inputs = tokens,
         .outputs = size,
         .panel_bytes = tokens * line,
         .panels = start + key_bytes},
        first_scale,
        first_scale + scales,
    };
}

// Where a head's key lies in a slot. Its value follows.
INLINE int64_t slot_offset(const KvCache *cache, int64_t head) {
    return (cache->layer * cache->heads + head) * 2 * vector_bytes(cache);
}

INLINE uint8_t *const *slots_of(const Call *call, int64_t row) {
    return call->slots + row / call->new_tokens * call->slot_stride;
}

// In the decoder, the position of a row's token.
INLINE int64_t position_of(const Call *call, int64_t source, int64_t row) {
    assert(call->new_tokens <= call->lengths[source] && call->lengths[source] <= call->slot_stride);
    return call->lengths[source] - call->new_tokens + row % call->new_tokens;
}
