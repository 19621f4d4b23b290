// Quantises weights. Each lane tries another scale for a group, and the one with the least squared error is kept.
// Errors in large weights count for more: by the plain sum, those are clipped and the model strays further.
// No lane's arithmetic depends on the instruction set, so neither does the result.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr int kCandidates = 16;
constexpr float kLargestWeight = 32768;  // of a row, once it is divided by its factor

struct Grid {
    float lowest, highest;
    float fewest_steps, most_steps;  // down from zero, at which a group's largest weight may be put
};

INLINE Floats nearest_steps(Floats values, const Grid& grid) {
    return lesser(greater(values, splat(grid.lowest)), splat(grid.highest)) + kRounder - kRounder;  // bounds NaN too
}

float best_scale(const float* weights, const Grid& grid) {
    float peak = 0;
    for (int i = 0; i < kGroup; ++i) peak = __builtin_fabsf(weights[i]) > __builtin_fabsf(peak) ? weights[i] : peak;
    float best = 0, least = kInfinity, stride = (grid.most_steps - grid.fewest_steps) / (kCandidates - 1);
    for (int first = 0; first < kCandidates; first += kLanes) {
        Floats steps, errors{};
        for (int lane = 0; lane < kLanes; ++lane) steps[lane] = grid.fewest_steps + stride * float(first + lane);
        Floats scales = widen(narrow(-peak / steps)), inverses = 1 / scales;
        for (int i = 0; i < kGroup; ++i) {
            Floats error = weights[i] - scales * nearest_steps(weights[i] * inverses, grid);
            errors += error * error * (weights[i] * weights[i] + 0.1f * peak * peak);
        }
        for (int lane = 0; lane < kLanes; ++lane)
            if (errors[lane] < least) least = errors[lane], best = scales[lane];
    }
    return best;
}

// Divides a row by a factor that brings its scales within fp16's range, and returns the factor.
float normalize_row(float* weights, int inputs) {
    float largest = 1e-25f;
    for (int i = 0; i < inputs; ++i) largest = greater(largest, __builtin_fabsf(weights[i]));
    float factor = largest / kLargestWeight, inverse = 1 / factor;
    for (int i = 0; i < inputs; ++i) weights[i] *= inverse;
    return factor;
}

// Turns kGroup weights of a normalised row into as many values, and returns their fp16 scale.
uint16_t quantize_group(const Grid& grid, const float* weights, int8_t* values) {
    float best = best_scale(weights, grid);
    for (int at = 0; at < kGroup; at += kLanes) {
        Floats steps = nearest_steps(load(weights + at) * (best == 0 ? 0 : 1 / best), grid);
        store(values + at, __builtin_convertvector(nearest_ints(steps), Bytes));
    }
    return narrow(splat(best))[0];
}

}  // namespace
}  // namespace foredraft
