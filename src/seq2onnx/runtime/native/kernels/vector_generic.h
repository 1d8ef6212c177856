// Plain C, for any little-endian processor. See vector.h.

enum { FLOAT_ROWS = 2, BYTE_ROWS = 2, BYTE_OFFSET = 0 };
#define TILE_PANELS(rows) 1

typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE bool any(Ints condition) { return condition[0] | condition[1] | condition[2] | condition[3]; }
INLINE float sum_of(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
INLINE float largest_of(Floats x) { return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])); }

INLINE Floats load_bfloat16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

// The exponents' biases differ by 112. Subnormal values go through integers, which is exact and never slow.
INLINE Floats load_float16(const void *from) {
    Words bits = (Words)load_bfloat16(from), size = bits << 1 >> 17;
    Floats value = (Floats)((size << 13) + (112 << 23));
    value = choose(size < 0x400, __builtin_convertvector((Ints)size, Floats) * 0x1p-24f, value);
    value = choose(size >= 0x7C00, (Floats)(size << 13 | 0x7F800000), value);
    return (Floats)((Words)value | (bits & 0x80000000));
}

// For values within fp16's range, or NaN.
INLINE void store_float16(void *to, Floats x) {
    Words size = (Words)x & INT32_MAX;
    Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)size + 0.5f) - (Words)splat(0.5f);
    Words bits = (Words)choose(size < 113 << 23, (Floats)subnormal, (Floats)normal);
    bits |= ((Words)(x != x) & 0x7FFF) | ((Words)x >> 31 << 15);
    Halves halves = __builtin_convertvector(bits, Halves);
    memcpy(to, &halves, sizeof halves);
}

INLINE Ints load_bytes(const void *from) {
    const int8_t *bytes = from;
    return (Ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE void store_bytes(void *to, Ints x) {
    for (int lane = 0; lane < LANES; lane++)
        ((uint8_t *)to)[lane] = (uint8_t)x[lane];
}

// A product of two bytes fits in 16 bits, which every processor multiplies quickly.
INLINE Ints dot_bytes(Ints sum, Ints activations, Bytes weights) {
    typedef int16_t Signed __attribute__((vector_size(LANES * 4)));
    Signed even = ((Signed)activations & 255) * ((Signed)((Shorts)weights << 8) >> 8);
    Signed odd = (Signed)((Shorts)activations >> 8) * ((Signed)weights >> 8);
    sum += ((Ints)((Words)even << 16) >> 16) + ((Ints)even >> 16);
    return sum + ((Ints)((Words)odd << 16) >> 16) + ((Ints)odd >> 16);
}
