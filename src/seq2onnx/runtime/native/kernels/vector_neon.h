// Arm NEON with the dot product extension, which multiplies signed bytes. See vector.h.
#include <arm_neon.h>

enum { FLOAT_ROWS = 6, BYTE_ROWS = 6, BYTE_OFFSET = 128 };
#define TILE_PANELS(rows) ((rows) <= 2 ? 2 : 1)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE bool any(Ints condition) { return vmaxvq_u32((uint32x4_t)condition); }
INLINE float sum_of(Floats x) { return vaddvq_f32(x); }
INLINE float largest_of(Floats x) { return vmaxvq_f32(x); }

INLINE Floats load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE Floats load_bfloat16(const void *from) {
    return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}
INLINE void store_float16(void *to, Floats x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }

INLINE Ints load_bytes(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

INLINE void store_bytes(void *to, Ints x) {
    int16x4_t halves = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

INLINE Ints dot_bytes(Ints sum, Ints activations, Bytes weights) {
    return vdotq_s32(sum, (int8x16_t)activations, (int8x16_t)weights);
}
