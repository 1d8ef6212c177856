// The vector layer. Every kernel is written once over it, and compiled once for each instruction set.
//
// The compiler's vector types give arithmetic and comparisons. Each vector_*.h adds the rest:
//   multiply_add, maximum, minimum   the last two give their second operand if it is NaN
//   any, sum_of, largest_of          across the lanes
//   load_float16, load_bfloat16, store_float16, store_bytes
//   dot_bytes                        adds, in each lane, 4 activation bytes times 4 signed weights
//   dot_nibbles, widen_nibbles       the same for up to 8 steps of 4-bit weights, in a cheaper sum
//   BYTE_OFFSET                      what the activations of those dot products have subtracted
//   FLOAT_ROWS, BYTE_ROWS, TILE_PANELS   the largest matmul tiles that stay in registers
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(ISA_avx512) || defined(ISA_avx512vnni)
enum { LANES = 16 };
#elif defined(ISA_avx2)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef int8_t Bytes __attribute__((vector_size(LANES * 4)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_FOR(name, count) UNROLLED for (int name = 0; name < (count); name++)

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats choose(Ints condition, Floats then, Floats otherwise) {
    return (Floats)((condition & (Ints)then) | (~condition & (Ints)otherwise));
}

#if defined(ISA_avx512) || defined(ISA_avx512vnni)
#include "vector_avx512.h"
#elif defined(ISA_avx2)
#include "vector_avx2.h"
#elif defined(ISA_neon)
#include "vector_neon.h"
#else
#include "vector_generic.h"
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
