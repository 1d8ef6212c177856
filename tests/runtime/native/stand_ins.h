// Plain C for the intrinsics of AVX-VNNI and AMX, so that their kernels can be tested on any x86 with AVX2.
// Each follows the pseudocode in Intel's Intrinsics Guide, and aborts where the processor would fault.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static inline int32_t four_products(const uint8_t *inputs, const int8_t *weights) {
    return inputs[0] * weights[0] + inputs[1] * weights[1] + inputs[2] * weights[2] + inputs[3] * weights[3];
}

#ifdef ISA_avxvnni
static
    __attribute__((noinline, unused)) __m256i stand_in_dpbusd(__m256i sums, __m256i inputs, __m256i weights) {
    for (int lane = 0; lane < 8; lane++)
        ((int32_t *)&sums)[lane] +=
            four_products((uint8_t *)&inputs + 4 * lane, (int8_t *)&weights + 4 * lane);
    return sums;
}
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 stand_in_dpbusd

#else // amx.c is written over the vector layer, so it runs on AVX2's too
#define __AMX_INT8__

static _Thread_local struct {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config;
    uint8_t tiles[8][16][64];
} amx;

static inline void require(int condition) {
    if (!condition)
        abort();
}

static inline void stand_in_release(void) { memset(&amx, 0, sizeof amx); }

static inline void stand_in_configure(const void *config) {
    stand_in_release();
    memcpy(&amx.config, config, 64);
    require(amx.config.palette == 1 && !memcmp(amx.config.reserved, (uint8_t[14]){0}, 14));
    for (int i = 0; i < 16; i++) {
        require(amx.config.rows[i] <= (i < 8 ? 16 : 0) && amx.config.row_bytes[i] <= 64);
        require(!amx.config.rows[i] == !amx.config.row_bytes[i]);
    }
}

static inline int rows_in(int tile) {
    require(amx.config.rows[tile]);
    return amx.config.rows[tile];
}

static inline void stand_in_zero(int tile) { memset(amx.tiles[tile], 0, (size_t)rows_in(tile) * 64); }

static inline void stand_in_load(int tile, const void *from, int64_t stride) {
    for (int row = 0; row < rows_in(tile); row++)
        memcpy(amx.tiles[tile][row], (const uint8_t *)from + row * stride, amx.config.row_bytes[tile]);
}

static inline void stand_in_store(int tile, void *to, int64_t stride) {
    for (int row = 0; row < rows_in(tile); row++)
        memcpy((uint8_t *)to + row * stride, amx.tiles[tile][row], amx.config.row_bytes[tile]);
}

static __attribute__((noinline, unused)) void stand_in_multiply(int sums, int inputs, int weights) {
    const uint16_t *bytes = amx.config.row_bytes;
    require(sums != inputs && sums != weights && inputs != weights);
    require(rows_in(sums) == rows_in(inputs) && bytes[sums] == bytes[weights]);
    require(bytes[inputs] == 4 * rows_in(weights));
    for (int row = 0; row < rows_in(sums); row++)
        for (int line = 0; line < rows_in(weights); line++)
            for (int column = 0; column < bytes[sums] / 4; column++)
                ((int32_t *)amx.tiles[sums][row])[column] += four_products(
                    amx.tiles[inputs][row] + 4 * line, (int8_t *)amx.tiles[weights][line] + 4 * column);
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _tile_loadconfig stand_in_configure
#define _tile_release stand_in_release
#define _tile_zero stand_in_zero
#define _tile_loadd stand_in_load
#define _tile_stored stand_in_store
#define _tile_dpbusd stand_in_multiply
#endif
