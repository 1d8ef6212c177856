// What the matmul kernels share. A tile is the few rows and panels whose sums stay in registers together.
#pragma once

#include "kernels.h"

enum { PANEL_VECTORS = PANEL / LANES, MOST_ROWS = 6, MOST_VECTORS = BLOCK / LANES, INTEGER_LINE = PANEL * 4 };

// Weights that will be needed soon. A tile fetches `step` bytes of each of their panels for each line that it
// reads. Where many tiles share that work, one stream is enough, and leaves more registers to the loop.
typedef struct {
    const uint8_t *panels;
    int64_t offset, panel_bytes, step;
    bool is_one_stream;
} Ahead;

typedef struct {
    Rows input;
    const Matrix *matrix;
    int64_t panel;
    float *output;
    int64_t output_stride;
    bool continues; // the output holds the sums over earlier inputs
    Ahead ahead;
} Tile;

INLINE const uint8_t *input_at(const Tile *tile, int row, int64_t offset) {
    return (const uint8_t *)tile->input.values + row * tile->input.stride + offset;
}

INLINE Ints four_inputs(const Tile *tile, int row, int64_t input) {
    int32_t bytes;
    memcpy(&bytes, input_at(tile, row, input), sizeof bytes);
    return bytes + (Ints){0};
}

// A line is what a panel holds for one step through the inputs.
INLINE const uint8_t *line_of(const Tile *tile, int vector, int64_t line, int64_t line_bytes) {
    const uint8_t *panel =
        tile->matrix->panels + (tile->panel + vector / PANEL_VECTORS) * tile->matrix->panel_bytes;
    return panel + line * line_bytes + vector % PANEL_VECTORS * (line_bytes / PANEL_VECTORS);
}

// Asks for the weights that one step of a tile's loop is to fetch.
INLINE void fetch_ahead(const Tile *tile, const int vectors, int64_t step) {
    const int streams = tile->ahead.is_one_stream ? 1 : vectors / PANEL_VECTORS;
    UNROLLED_FOR (panel, streams)
        prefetch(tile->ahead.panels,
                 tile->ahead.offset + panel * tile->ahead.panel_bytes + step * tile->ahead.step);
}

// Goes on to later rows, and to a later share of the weights ahead.
INLINE void move_down(Tile *tile, int64_t rows, int64_t ahead_bytes) {
    tile->input.values = (const uint8_t *)tile->input.values + rows * tile->input.stride;
    if (tile->input.quantizations)
        tile->input.quantizations += rows;
    tile->output += rows * tile->output_stride;
    tile->ahead.offset += ahead_bytes;
}

INLINE Floats scales_of(const Tile *tile, int vector, int64_t group, int64_t groups) {
    int64_t panel = tile->panel + vector / PANEL_VECTORS;
    return load(tile->matrix->scales + (panel * groups + group) * PANEL + vector % PANEL_VECTORS * LANES);
}

INLINE float *output_at(const Tile *tile, int row, int vector) {
    return tile->output + row * tile->output_stride + vector * LANES;
}

INLINE void store_dequantized(const Tile *tile, int row, int vector, Floats sum) {
    Quantization input = tile->input.quantizations[row];
    Floats weight_sums = load(tile->matrix->sums + tile->panel * PANEL + vector * LANES);
    store(output_at(tile, row, vector),
          multiply_add(weight_sums, splat(-input.zero_point), sum) * input.scale);
}

// The int8 output, from the sum of weight * byte. Every int8 kernel ends here, with the same sum.
INLINE void store_int8_sum(const Tile *tile, int row, int vector, Ints sum) {
    store_dequantized(tile, row, vector, to_floats(sum) * scales_of(tile, vector, 0, 1));
}

// Multiplies a block of int8 with AMX, or returns false where that does not apply.
bool multiply_with_amx(Tile tile, int64_t rows, int64_t panels);
