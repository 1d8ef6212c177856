// The vector layer. Every kernel is written once over it, and compiled once for each instruction set.
//
// The compiler's vector types give arithmetic and comparisons. Each vector_*.h adds the rest:
//   multiply_add, maximum, minimum   the last two give their second operand if it is NaN
//   any, sum_of, largest_of          across the lanes
//   load_float16, load_bfloat16, store_float16, load_bytes (signed), store_bytes (unsigned)
//   dot_bytes                        adds, in each lane, 4 activation bytes times 4 signed weights
//   BYTE_OFFSET                      what the activations of those dot products have subtracted
//   FLOAT_ROWS, BYTE_ROWS, TILE_PANELS   the largest matmul tiles that stay in registers
// x86 without VNNI has no dot_bytes. It has pair_products, which adds each two products in 16 bits, and
// widen_pairs, which adds each two of those in 32.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(ISA_avx512) || defined(ISA_avx512vnni) || defined(ISA_amx)
#define USES_AVX512
enum { LANES = 16 };
#elif defined(ISA_avx2) || defined(ISA_avxvnni)
#define USES_AVX2
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Shorts __attribute__((vector_size(LANES * 4)));
typedef int8_t Bytes __attribute__((vector_size(LANES * 4)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_FOR(name, count) UNROLLED for (int name = 0; name < (count); name++)

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats choose(Ints condition, Floats then, Floats otherwise) {
    return (Floats)((condition & (Ints)then) | (~condition & (Ints)otherwise));
}

#if defined(USES_AVX512)
#include "vector_avx512.h"
#elif defined(USES_AVX2)
#include "vector_avx2.h"
#elif defined(ISA_neon) || defined(ISA_i8mm)
#include "vector_neon.h"
#else
#include "vector_generic.h"
#endif

// dot_nibbles is dot_bytes for up to 8 steps of 4-bit weights, in a cheaper sum that widen_nibbles ends.
#if defined(ISA_avx2) || defined(ISA_avx512)
// The export limits pairs of weights, so that the sum of two products fits in 16 bits.
INLINE Ints dot_bytes(Ints sum, Ints activations, Bytes weights) {
    return sum + widen_pairs(pair_products(activations, weights));
}

// 16 products of at most 255 * 8 fit too.
INLINE Ints dot_nibbles(Ints pairs, Ints activations, Bytes weights) {
    return (Ints)((Shorts)pairs + pair_products(activations, weights));
}
INLINE Ints widen_nibbles(Ints pairs) { return widen_pairs((Shorts)pairs); }
#else
INLINE Ints dot_nibbles(Ints sum, Ints activations, Bytes weights) {
    return dot_bytes(sum, activations, weights);
}
INLINE Ints widen_nibbles(Ints sum) { return sum; }
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
INLINE int64_t round_up(int64_t size, int64_t step) { return divide_up(size, step) * step; }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

// With fewer than LANES floats left, the other lanes are zero.
INLINE Floats load_up_to(const float *from, int64_t left) {
    if (__builtin_expect(left >= LANES, 1))
        return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, (size_t)left * sizeof(float));
    return load(lanes);
}

INLINE void store_up_to(float *to, Floats x, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, x);
    } else {
        float lanes[LANES];
        store(lanes, x);
        memcpy(to, lanes, (size_t)left * sizeof(float));
    }
}

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    UNROLLED_FOR (lane, LANES)
        numbers[lane] = lane;
    return numbers;
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this leaves a small float's nearest integer in the low bits.
static const float ROUNDER = 12582912.0f;

INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + ROUNDER) - (Words)splat(ROUNDER)); }

INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

// Within two units in the last place. It is exactly 0 below -87, so that hidden keys get no weight.
INLINE Floats exponential(Floats x) {
    Floats bounded = minimum(splat(88), maximum(splat(-87), x));
    Ints power = nearest(bounded * 1.44269504f);
    Floats rest = multiply_add(to_floats(power), splat(-0.693359375f), bounded);
    rest = multiply_add(to_floats(power), splat(2.12194440e-4f), rest);
    static const float inverse_factorials[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    Floats series = splat(1 / 720.0f);
    for (int i = 0; i < 6; i++)
        series = multiply_add(series, rest, splat(inverse_factorials[i]));
    return series * (Floats)(((Words)power + 127) << 23 & (Words) ~(x < -87.0f));
}
