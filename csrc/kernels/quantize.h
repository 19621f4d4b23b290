// Quantises weights. Each lane tries another scale for a group, and the one with the least squared error is kept.
// No lane's arithmetic depends on the instruction set, so neither does the result.
#pragma once

#include "dot.h"
#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr int kCandidates = 16;
constexpr float kLargestWeight = 32768;  // of a row, once it is divided by its factor

struct Grid {
    float lowest, highest;
    float fewest_steps = 0, most_steps = 0;  // down from zero, at which a group's largest weight may be put
};

INLINE Floats nearest_steps(Floats values, const Grid& grid) {
    return lesser(greater(values, splat(grid.lowest)), splat(grid.highest)) + kRounder - kRounder;  // bounds NaN too
}

// The weight of the largest size.
float peak_of(const float* weights, int count) {
    float peak = 0;
    for (int i = 0; i < count; ++i) peak = __builtin_fabsf(weights[i]) > __builtin_fabsf(peak) ? weights[i] : peak;
    return peak;
}

// The best of the scales for a group. The squared error of a weight counts `importance(weight)` times.
template <class Importance>
float best_scale(const float* weights, const Grid& grid, const float (&candidates)[kCandidates], Importance importance) {
    float best = 0, least = kInfinity;
    for (int first = 0; first < kCandidates; first += kLanes) {
        Floats scales = load(candidates + first), inverses = 1 / scales, errors{};
        for (int i = 0; i < kGroup; ++i) {
            Floats error = weights[i] - scales * nearest_steps(weights[i] * inverses, grid);
            errors += error * error * float(importance(weights[i]));
        }
        for (int lane = 0; lane < kLanes; ++lane)
            if (errors[lane] < least) least = errors[lane], best = scales[lane];
    }
    return best;
}

void round_weights(const float* weights, int count, float scale, const Grid& grid, int8_t* values) {
    for (int at = 0; at < count; at += kLanes)
        store(values + at, to_bytes(nearest_ints(nearest_steps(load(weights + at) * (scale == 0 ? 0 : 1 / scale), grid))));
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
// Errors in large weights count for more: by the plain sum, those are clipped and the model strays further.
uint16_t quantize_group(const Grid& grid, const float* weights, int8_t* values) {
    float peak = peak_of(weights, kGroup), stride = (grid.most_steps - grid.fewest_steps) / (kCandidates - 1), candidates[kCandidates];
    for (int i = 0; i < kCandidates; ++i) candidates[i] = -peak / (grid.fewest_steps + stride * float(i));
    for (int at = 0; at < kCandidates; at += kLanes) store(candidates + at, widen(narrow(load(candidates + at))));
    float best = best_scale(weights, grid, candidates, [&](float weight) { return weight * weight + 0.1f * peak * peak; });
    round_weights(weights, kGroup, best, grid, values);
    return narrow(splat(best))[0];
}

}  // namespace
}  // namespace foredraft
