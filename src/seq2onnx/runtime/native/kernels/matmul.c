// Matrix multiplication over packed panels, a register tile at a time.
//
// The tile functions take their format and size as constants, so that each use compiles to its own loop.
// Every output is summed in the order of its inputs, so a row's result does not depend on the other rows.
#include "tile.h"

enum {
    SLICE_FLOATS = 5120,      // with the inputs that they meet, these fit the first-level cache
    SLICED_TILES = 3,         // from this many, widening the weights once is worth a copy
    LOOKAHEAD_BYTES = 1024,   // how far a lone tile fetches ahead within a panel,
    SHORT_PANEL_BYTES = 4096, // unless the panel is this short: it then fetches the next ones
};

// With a list of `nonzeros`, a tile reads only those lines.
INLINE void float_tile(const Tile *tile, const int format, const int rows, const int vectors,
                       const uint16_t *nonzeros) {
    Floats sums[MOST_ROWS][MOST_VECTORS], weights[MOST_VECTORS];
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            sums[row][v] = tile->continues ? load(output_at(tile, row, v)) : splat(0);
    for (int64_t i = 0, count = nonzeros ? nonzeros[0] : tile->matrix->inputs; i < count; i++) {
        const int64_t input = nonzeros ? nonzeros[1 + i] : i;
        fetch_ahead(tile, vectors, tile->ahead.is_one_stream ? i : input);
        UNROLLED_FOR (v, vectors)
            weights[v] = load_as(format, line_of(tile, v, input, PANEL * float_bytes(format)));
        UNROLLED_FOR (row, rows) {
            Floats x = splat(*(const float *)input_at(tile, row, input * 4));
            UNROLLED_FOR (v, vectors)
                sums[row][v] = multiply_add(x, weights[v], sums[row][v]);
        }
    }
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            store(output_at(tile, row, v), sums[row][v]);
}

INLINE void int8_tile(const Tile *tile, const int rows, const int vectors, const uint16_t *nonzeros) {
    Ints sums[MOST_ROWS][MOST_VECTORS];
    Bytes weights[MOST_VECTORS];
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            sums[row][v] = (Ints){0};
    for (int64_t i = 0, count = nonzeros ? nonzeros[0] : divide_up(tile->matrix->inputs, 4); i < count; i++) {
        const int64_t line = nonzeros ? nonzeros[1 + i] : i;
        fetch_ahead(tile, vectors, tile->ahead.is_one_stream ? i : line);
        UNROLLED_FOR (v, vectors)
            weights[v] = (Bytes)load(line_of(tile, v, line, INTEGER_LINE));
        UNROLLED_FOR (row, rows) {
            Ints x = four_inputs(tile, row, line * 4);
            UNROLLED_FOR (v, vectors)
                sums[row][v] = dot_bytes(sums[row][v], x, weights[v]);
        }
    }
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            store_int8_sum(tile, row, v, sums[row][v]);
}

#ifdef ISA_i8mm
// One panel with Arm's i8mm, whose instruction multiplies 2 rows by 2 outputs, over 8 inputs.
INLINE void i8mm_tile(const Tile *tile, const int rows) {
    const int pairs = (rows + 1) / 2; // an odd last row is its own partner
    Ints sums[MOST_ROWS / 2][PANEL_VECTORS][2] = {0};
    for (int64_t line = 0; line * 4 < tile->matrix->inputs; line += 2) {
        Bytes inputs[MOST_ROWS / 2];
        fetch_ahead(tile, PANEL_VECTORS, line);
        fetch_ahead(tile, PANEL_VECTORS, line + 1);
        UNROLLED_FOR (pair, pairs)
            inputs[pair] =
                vcombine_s8(vld1_s8((const int8_t *)input_at(tile, 2 * pair, line * 4)),
                            vld1_s8((const int8_t *)input_at(tile, least(2 * pair + 1, rows - 1), line * 4)));
        UNROLLED_FOR (v, PANEL_VECTORS) {
            const int32x4x2_t weights = vzipq_s32((Ints)load(line_of(tile, v, line, INTEGER_LINE)),
                                                  (Ints)load(line_of(tile, v, line + 1, INTEGER_LINE)));
            UNROLLED_FOR (pair, pairs)
                UNROLLED_FOR (half, 2)
                    sums[pair][v][half] =
                        vmmlaq_s32(sums[pair][v][half], inputs[pair], (Bytes)weights.val[half]);
        }
    }
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, PANEL_VECTORS) {
            const Ints left = sums[row / 2][v][0], right = sums[row / 2][v][1];
            const int first = row % 2 * 2;
            store_int8_sum(tile, row, v,
                           (Ints){left[first], left[first + 1], right[first], right[first + 1]});
        }
}
#endif

// The float totals wait in the output, which leaves the registers to the integer sums.
INLINE void int4_tile(const Tile *tile, const int rows, const int vectors) {
    const int64_t inputs = tile->matrix->inputs, group = tile->matrix->group,
                  groups = divide_up(inputs, group);
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            store(output_at(tile, row, v), splat(0));
    for (int64_t start = 0, in_group = 0; start < inputs; start += INT4_RUN) {
        Ints sums[MOST_ROWS][MOST_VECTORS];
        Bytes weights[MOST_VECTORS];
        UNROLLED_FOR (row, rows)
            UNROLLED_FOR (v, vectors)
                sums[row][v] = (Ints){0};
        _Pragma("GCC unroll 1") for (int64_t line = start / 8; line < (start + INT4_RUN) / 8; line++) {
            fetch_ahead(tile, vectors, line);
            UNROLLED_FOR (half, 2) {
                UNROLLED_FOR (v, vectors) {
                    Words nibbles = (Words)load(line_of(tile, v, line, INTEGER_LINE));
                    weights[v] = ((Bytes)(nibbles >> 4 * half) & 15) - 8;
                }
                UNROLLED_FOR (row, rows) {
                    Ints x = four_inputs(tile, row, line * 8 + half * 4);
                    UNROLLED_FOR (v, vectors)
                        sums[row][v] = dot_nibbles(sums[row][v], x, weights[v]);
                }
            }
        }
        in_group += start == (in_group + 1) * group;
        UNROLLED_FOR (row, rows)
            UNROLLED_FOR (v, vectors) {
                float *total = output_at(tile, row, v);
                Floats scales = scales_of(tile, v, in_group, groups);
                store(total, multiply_add(to_floats(widen_nibbles(sums[row][v])), scales, load(total)));
            }
    }
    UNROLLED_FOR (row, rows)
        UNROLLED_FOR (v, vectors)
            store_dequantized(tile, row, v, load(output_at(tile, row, v)));
}

INLINE void any_tile(const Tile *tile, const int format, const int rows, const int panels) {
#ifdef ISA_i8mm
    if (format == INT8 && rows >= 4 && panels == 1) { // fewer rows do not repay interleaving the weights
        i8mm_tile(tile, rows);
        return;
    }
#endif
    if (format == INT8)
        int8_tile(tile, rows, panels * PANEL_VECTORS, NULL);
    else if (format == INT4)
        int4_tile(tile, rows, panels * PANEL_VECTORS);
    else
        float_tile(tile, format, rows, panels * PANEL_VECTORS, NULL);
}

INLINE int tile_rows(int64_t format) { return format >= INT8 ? BYTE_ROWS : FLOAT_ROWS; }

INLINE void tiles_across(Tile tile, const int format, const int rows, const bool is_one_stream,
                         int64_t panels) {
    if (rows > tile_rows(format))
        return;
    const Matrix matrix = *tile.matrix; // a copy, which the compiler knows that no store changes
    tile.matrix = &matrix;
    tile.ahead.is_one_stream = is_one_stream;
    for (int64_t stop = tile.panel + panels, done; tile.panel < stop; tile.panel += done) {
        done = stop - tile.panel >= TILE_PANELS(rows) ? TILE_PANELS(rows) : 1;
        if (done > 1)
            any_tile(&tile, format, rows, TILE_PANELS(rows));
        else
            any_tile(&tile, format, rows, 1);
        tile.output += done * PANEL;
        tile.ahead.offset += done * tile.ahead.panel_bytes;
    }
}

typedef void TileFunction(const Tile *tile, int64_t panels);

#define DEFINE_TILE(format, rows)                                   \
    static void format##_##rows(const Tile *tile, int64_t panels) { \
        if (format == INT8 && tile->ahead.is_one_stream)            \
            tiles_across(*tile, format, rows, true, panels);        \
        else                                                        \
            tiles_across(*tile, format, rows, false, panels);       \
    }
#define NAME_TILE(format, rows) [format][rows] = format##_##rows,
#define EACH_SIZE(F, format) F(format, 1) F(format, 2) F(format, 3) F(format, 4) F(format, 5) F(format, 6)
#define EACH_TILE(F)      \
    EACH_SIZE(F, FLOAT32) \
    EACH_SIZE(F, FLOAT16) \
    EACH_SIZE(F, BFLOAT16) EACH_SIZE(F, SCALED_BYTES) EACH_SIZE(F, INT8) EACH_SIZE(F, INT4)

EACH_TILE(DEFINE_TILE)
static TileFunction *const TILES[][MOST_ROWS + 1] = {EACH_TILE(NAME_TILE)};

static void add_corrections(Rows input, int64_t rows, const Matrix *matrix, Range panels, float *output,
                            int64_t stride) {
    for (int64_t i = matrix->corrected[panels.start]; i < matrix->corrected[panels.stop]; i++) {
        Correction correction = matrix->corrections[i];
        for (int64_t row = 0; row < rows; row++) {
            const float *x = (const float *)((const uint8_t *)input.values + row * input.stride);
            output[row * stride + correction.output - panels.start * PANEL] +=
                x[correction.input] * correction.residual;
        }
    }
}

// Rows in nearly equal tiles, which share out fetching the weights that come next.
static void tiles_down(Tile tile, int64_t rows, int64_t tiles, int64_t panels, int64_t ahead_bytes) {
    const int64_t height = rows / tiles, taller = rows % tiles, share = ahead_bytes / tiles;
    for (int64_t index = 0; index < tiles; index++) {
        const int64_t count = height + (index < taller);
        TILES[tile.matrix->format][count](&tile, panels);
        move_down(&tile, count, share);
    }
}

INLINE void widen_as(const int format, const uint8_t *from, int64_t count, float *to) {
    for (int64_t i = 0; i < count; i += PANEL)
        UNROLLED_FOR (v, PANEL_VECTORS)
            store(to + i + v * LANES, load_as(format, from + (i + v * LANES) * float_bytes(format)));
}

// For many rows of floats: a slice of the inputs at a time, whose weights stay in the first-level cache as
// fp32.
static void tiles_in_slices(Tile tile, int64_t rows, int64_t tiles, int64_t panels) {
    const Matrix *whole = tile.matrix;
    const int64_t line_bytes = PANEL * float_bytes(whole->format), first = tile.panel * whole->panel_bytes;
    const int64_t slices = divide_up(whole->inputs, SLICE_FLOATS / (panels * PANEL)),
                  size = divide_up(whole->inputs, slices);
    _Alignas(64) float widened[SLICE_FLOATS];
    Matrix slice = {.format = FLOAT32};
    tile.matrix = &slice, tile.panel = 0;
    for (int64_t start = 0; start < whole->inputs; start += size) {
        uint8_t *weights = whole->panels + first + start * line_bytes;
        slice.inputs = least(size, whole->inputs - start);
        slice.panels = whole->format == FLOAT32 ? weights : (uint8_t *)widened;
        slice.panel_bytes = whole->format == FLOAT32 ? whole->panel_bytes : slice.inputs * PANEL * 4;
        for (int64_t panel = 0; whole->format != FLOAT32 && panel < panels; panel++) {
            const uint8_t *from = weights + panel * whole->panel_bytes;
            float *to = widened + panel * slice.inputs * PANEL;
            if (whole->format == FLOAT16)
                widen_as(FLOAT16, from, slice.inputs * PANEL, to);
            else if (whole->format == BFLOAT16)
                widen_as(BFLOAT16, from, slice.inputs * PANEL, to);
            else
                widen_as(SCALED_BYTES, from, slice.inputs * PANEL, to);
        }
        const bool is_last = start + size >= whole->inputs;
        tile.ahead.offset = first + (is_last ? panels * whole->panel_bytes : (start + size) * line_bytes);
        tiles_down(tile, rows, tiles, panels, size * line_bytes);
        tile.input.values = (const float *)tile.input.values + slice.inputs;
        tile.continues = true;
    }
}

void multiply(Rows input, int64_t rows, const Matrix *matrix, Range panels, float *output,
              int64_t output_stride) {
    assert(rows > 0 && panels.start >= 0 && panels.stop <= panels_of(matrix));
    assert((matrix->format >= INT8) == (input.quantizations != NULL));
    if (matrix->format == INT8_BY_OUTPUT) {
        multiply_by_output(input, rows, matrix, panels, output, output_stride);
        return;
    }
    const int64_t tiles = divide_up(rows, tile_rows(matrix->format)), panel_bytes = matrix->panel_bytes;
    const int64_t line_bytes = matrix->format >= INT8 ? INTEGER_LINE : PANEL * float_bytes(matrix->format);
    const Ahead next_block = {matrix->panels, panels.stop * panel_bytes, panel_bytes, line_bytes, false};
    const Tile block = {input, matrix, panels.start, output, output_stride, false, next_block};
    if (matrix->format == INT8 && multiply_with_amx(block, rows, length_of(panels)))
        return;
    const int64_t width = tiles == 1 ? length_of(panels) : TILE_PANELS(divide_up(rows, tiles));
    // Panels are the outer loop, so that each is read from memory once.
    for (int64_t panel = panels.start; panel < panels.stop; panel += width) {
        const int64_t count = least(width, panels.stop - panel);
        const int64_t distance =
            tiles == 1 && panel_bytes > SHORT_PANEL_BYTES ? LOOKAHEAD_BYTES : count * panel_bytes;
        const bool is_one_stream = matrix->format == INT8 && tiles >= count;
        const int64_t stream_panels = is_one_stream ? count : 1;
        const Ahead ahead = {matrix->panels, panel * panel_bytes + distance, panel_bytes,
                             divide_up(stream_panels * line_bytes, tiles), is_one_stream};
        const Tile tile = {input,         matrix, panel, output + (panel - panels.start) * PANEL,
                           output_stride, false,  ahead};
        if (matrix->format < INT8 && tiles >= SLICED_TILES && matrix->inputs > 0)
            tiles_in_slices(tile, rows, tiles, count);
        else
            tiles_down(tile, rows, tiles, count, stream_panels * panel_bytes);
    }
    if (matrix->corrected)
        add_corrections(input, rows, matrix, panels, output, output_stride);
}

INLINE void sparse_row(const Tile *tile, const uint16_t *nonzeros) {
    if (tile->matrix->format == INT8)
        int8_tile(tile, 1, MOST_VECTORS, nonzeros);
    else if (tile->matrix->format == FLOAT32)
        float_tile(tile, FLOAT32, 1, MOST_VECTORS, nonzeros);
    else if (tile->matrix->format == FLOAT16)
        float_tile(tile, FLOAT16, 1, MOST_VECTORS, nonzeros);
    else
        float_tile(tile, BFLOAT16, 1, MOST_VECTORS, nonzeros);
}

void multiply_sparse(Rows input, int64_t rows, const uint16_t *nonzeros, int64_t list_stride,
                     const Matrix *matrix, int64_t panel, float output[][BLOCK]) {
    assert(nonzeros && panel + BLOCK_PANELS <= panels_of(matrix) && matrix->format != INT4);
    const int64_t line_bytes = matrix->format == INT8 ? INTEGER_LINE : PANEL * float_bytes(matrix->format);
    const int64_t block_bytes = BLOCK_PANELS * matrix->panel_bytes;
    const Ahead ahead = {matrix->panels, panel * matrix->panel_bytes + block_bytes, matrix->panel_bytes,
                         line_bytes, false};
    Tile tile = {input, matrix, panel, output[0], BLOCK, false, ahead};
    int64_t listed = 1;
    for (int64_t row = 0; row < rows; row++)
        listed += nonzeros[row * list_stride];
    // A few rows fetch their own lines of the next block. Many need nearly all of it, so they fetch it in
    // order.
    const bool fetches_all = listed * line_bytes > 2 * matrix->panel_bytes;
    for (int64_t row = 0; row < rows; row++, nonzeros += list_stride) {
        if (fetches_all) {
            tile.ahead.step = divide_up(block_bytes, listed), tile.ahead.is_one_stream = true;
            sparse_row(&tile, nonzeros);
        } else {
            tile.ahead.is_one_stream = false;
            sparse_row(&tile, nonzeros);
        }
        move_down(&tile, 1, fetches_all ? nonzeros[0] * tile.ahead.step : 0);
    }
    if (matrix->corrected)
        add_corrections(input, rows, matrix, (Range){panel, panel + BLOCK_PANELS}, output[0], BLOCK);
}
