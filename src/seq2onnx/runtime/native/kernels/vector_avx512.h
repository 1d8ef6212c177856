// AVX-512, with VNNI or without. See vector.h.
#include <immintrin.h>

enum { FLOAT_ROWS = 6, BYTE_ROWS = 6, BYTE_OFFSET = 0 };
#define TILE_PANELS(rows) 4

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE bool any(Ints condition) { return _mm512_test_epi32_mask((__m512i)condition, (__m512i)condition); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float largest_of(Floats x) { return _mm512_reduce_max_ps(x); }

INLINE Floats load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE Floats load_bfloat16(const void *from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE void store_float16(void *to, Floats x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, 0)); }
INLINE Ints load_bytes(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_bytes(void *to, Ints x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }

#ifndef ISA_avx512
INLINE Ints dot_bytes(Ints sum, Ints activations, Bytes weights) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)activations, (__m512i)weights);
}
#else
INLINE Shorts pair_products(Ints activations, Bytes weights) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)activations, (__m512i)weights);
}

INLINE Ints widen_pairs(Shorts pairs) {
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
#endif
