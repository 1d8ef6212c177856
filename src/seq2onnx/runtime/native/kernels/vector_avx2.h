// AVX2 with FMA and F16C, with AVX-VNNI or without. See vector.h.
#include <immintrin.h>

enum { FLOAT_ROWS = 6, BYTE_OFFSET = 0 };
#define TILE_PANELS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any(Ints condition) { return _mm256_movemask_ps((__m256)condition); }

INLINE float sum_of(Floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE float largest_of(Floats x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

INLINE Floats load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE Floats load_bfloat16(const void *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE void store_float16(void *to, Floats x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }

INLINE Ints load_bytes(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE void store_bytes(void *to, Ints x) {
    __m256i words = (__m256i)x;
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64(to, _mm_packus_epi16(halves, halves));
}

#ifdef ISA_avxvnni
enum { BYTE_ROWS = 6 };

INLINE Ints dot_bytes(Ints sum, Ints activations, Bytes weights) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)activations, (__m256i)weights);
}
#else
enum { BYTE_ROWS = 4 };

INLINE Shorts pair_products(Ints activations, Bytes weights) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)activations, (__m256i)weights);
}

INLINE Ints widen_pairs(Shorts pairs) {
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#endif
