// The int8 matmul on Intel's AMX. Sixteen lines of a panel are already one of its tiles of weights.
//
// Tile registers 0 to 3 hold the sums of four panels, 4 holds the inputs, and 6 and 7 take turns with
// weights. Each call configures and releases them, so a thread keeps no state that other code could change.
#include "tile.h"

#ifndef __AMX_INT8__
bool multiply_with_amx(Tile tile, int64_t rows, int64_t panels) { return false; }
#else

enum {
    AMX_ROWS = 16,
    AMX_LINES = PADDED_INPUTS / 4,
    LEAST_ROWS = 7, // fewer are one tile for VNNI, and bound by memory
};

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

// GCC's intrinsics do not declare all the memory that they read.
INLINE void make_visible(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

static void configure(int64_t rows) {
    _Alignas(64) TileConfig config = {.palette = 1};
    for (int i = 0; i < 8; i++)
        config.row_bytes[i] = INTEGER_LINE, config.rows[i] = (uint8_t)(i < 6 ? rows : AMX_LINES);
    make_visible(&config);
    _tile_loadconfig(&config);
    make_visible(&config);
}

static void amx_tile(const Tile *tile, int64_t rows) {
    const int64_t panel_bytes = tile->matrix->panel_bytes;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t line = 0; line * 4 < tile->matrix->inputs; line += AMX_LINES) {
        const uint8_t *weights = line_of(tile, 0, line, INTEGER_LINE);
        for (int64_t at = line * tile->ahead.step; at < (line + AMX_LINES) * tile->ahead.step; at += 64)
            prefetch(tile->ahead.panels, tile->ahead.offset + at);
        _tile_loadd(4, input_at(tile, 0, line * 4), tile->input.stride);
        _tile_loadd(6, weights, INTEGER_LINE);
        _tile_dpbusd(0, 4, 6);
        _tile_loadd(7, weights + panel_bytes, INTEGER_LINE);
        _tile_dpbusd(1, 4, 7);
        _tile_loadd(6, weights + 2 * panel_bytes, INTEGER_LINE);
        _tile_dpbusd(2, 4, 6);
        _tile_loadd(7, weights + 3 * panel_bytes, INTEGER_LINE);
        _tile_dpbusd(3, 4, 7);
    }
    _Alignas(64) int32_t sums[AMX_ROWS][BLOCK];
    _tile_stored(0, sums[0], sizeof sums[0]);
    _tile_stored(1, sums[0] + PANEL, sizeof sums[0]);
    _tile_stored(2, sums[0] + 2 * PANEL, sizeof sums[0]);
    _tile_stored(3, sums[0] + 3 * PANEL, sizeof sums[0]);
    for (int row = 0; row < rows; row++)
        UNROLLED_FOR (v, MOST_VECTORS)
            store_int8_sum(tile, row, v, (Ints)load(sums[row] + v * LANES));
}

bool multiply_with_amx(Tile tile, int64_t rows, int64_t panels) {
    if (rows < LEAST_ROWS || panels != BLOCK_PANELS)
        return false;
    const int64_t tiles = divide_up(rows, AMX_ROWS), height = divide_up(rows, tiles);
    tile.ahead.step = divide_up(panels * INTEGER_LINE, tiles);
    configure(height);
    // All the tiles have the configured height, so the last may go over some rows again.
    for (int64_t index = 0; index < tiles; index++) {
        Tile part = tile;
        move_down(&part, least(index * height, rows - height),
                  index * panels * tile.matrix->panel_bytes / tiles);
        amx_tile(&part, height);
    }
    _tile_release();
    return true;
}
#endif
