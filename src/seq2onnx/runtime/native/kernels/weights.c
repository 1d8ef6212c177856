// Reading packed weights back, and what is derived from them when a model is loaded.
#include "kernels.h"

Floats weights_at(const Matrix *matrix, int64_t input, int64_t output) {
    const uint8_t *panel = matrix->panels + output / PANEL * matrix->panel_bytes;
    if (matrix->format == INT8_BY_OUTPUT) {
        Ints levels = {0};
        UNROLLED_FOR (lane, LANES)
            levels[lane] = (int8_t)panel[(output % PANEL + lane) * (matrix->panel_bytes / PANEL) + input];
        return to_floats(levels) * load(matrix->scales + output);
    }
    if (matrix->format != INT8)
        return load_as(matrix->format,
                       panel + (input * PANEL + output % PANEL) * float_bytes(matrix->format));
    Words four = (Words)load(panel + (input / 4 * PANEL + output % PANEL) * 4);
    return to_floats((Ints)(four << (24 - 8 * (int)(input % 4))) >> 24) * load(matrix->scales + output);
}

// With a zero point of 0, multiplying by ones needs no sums itself.
void sum_weights(const Matrix *matrix) {
    const int64_t padded = round_up(matrix->inputs, INT4_RUN);
    uint8_t ones[padded];
    memset(ones, 0, (size_t)padded);
    memset(ones, 1, (size_t)matrix->inputs);
    const Rows input = {ones, 0, &(Quantization){1, 0}};
    for (int64_t panel = 0; panel < panels_of(matrix); panel++) {
        float sums[PANEL];
        multiply(input, 1, matrix, (Range){panel, panel + 1}, sums, 0);
        memcpy(matrix->sums + panel * PANEL, sums, sizeof sums);
    }
}

INLINE Floats standardized(const Head *head, int64_t input, int64_t output) {
    return (weights_at(head->linear.matrix, input, output) - head->centre[input]) *
           (1 / head->spreads[input]);
}

// The least scale at which each weight, and for int8 each pair of them, fits.
static Floats group_scale(const Head *head, int64_t format, Range inputs, int64_t output) {
    Floats largest = splat(1e-30f), previous = splat(0);
    for (int64_t input = inputs.start; input < inputs.stop; input++) {
        Floats weights = standardized(head, input, output);
        largest = maximum(largest, absolute(weights));
        if (format == INT8 && input % 2)
            largest = maximum(largest, absolute(weights + previous));
        previous = weights;
    }
    return largest / (format == INT8 ? 127.0f : 7.49f);
}

void sketch_matrix(const Head *head, float *errors, float *norms) {
    const Matrix *matrix = head->linear.matrix, *sketch = head->sketch;
    assert(sketch->format >= INT8 && sketch->inputs == matrix->inputs && sketch->outputs == matrix->outputs);
    const int64_t groups = divide_up(matrix->inputs, sketch->group),
                  per_line = sketch->format == INT8 ? 4 : 8;
    for (int64_t output = 0; output < panels_of(matrix) * PANEL; output += LANES) {
        uint8_t *lines = sketch->panels + output / PANEL * sketch->panel_bytes + output % PANEL * 4;
        Floats error_squares = splat(0), squares = splat(0);
        for (int64_t group = 0; group < groups; group++) {
            const Range inputs = {group * sketch->group, least((group + 1) * sketch->group, matrix->inputs)};
            const Floats scale = group_scale(head, sketch->format, inputs, output), inverse = 1 / scale;
            store(sketch->scales + (output / PANEL * groups + group) * PANEL + output % PANEL, scale);
            for (int64_t first = inputs.start; first < inputs.stop; first += per_line) {
                Words line = {0};
                for (int i = 0; i < per_line; i++) {
                    Floats weights =
                        first + i < inputs.stop ? standardized(head, first + i, output) : splat(0);
                    Ints levels = nearest(weights * inverse);
                    Floats rounded = to_floats(levels) * scale;
                    error_squares += (weights - rounded) * (weights - rounded), squares += rounded * rounded;
                    line |= per_line == 4 ? ((Words)levels & 255) << 8 * i
                                          : (((Words)levels + 8) & 15) << (i % 4 * 8 + i / 4 * 4);
                }
                store(lines + first / per_line * PANEL * 4, (Floats)line);
            }
        }
        for (int lane = 0; lane < LANES; lane++)
            errors[output + lane] = sqrtf(error_squares[lane]), norms[output + lane] = sqrtf(squares[lane]);
    }
    for (int64_t i = 0; matrix->corrected && i < matrix->corrected[panels_of(matrix)]; i++) {
        const Correction correction = matrix->corrections[i];
        errors[correction.output] += fabsf(correction.residual) / head->spreads[correction.input];
    }
}
