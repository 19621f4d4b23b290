// Quantises weights. Each lane tries another scale for a group, and the one with the least squared error is kept.
// Errors in large weights count for more: by the plain sum, those are clipped and the model strays further.
// No lane's arithmetic depends on the instruction set, so neither does the result.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr int kCandidates = 16;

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

void quantize_group(Format format, const float* weights, int8_t* values, uint16_t* scale) {
    Grid grid = format == Format::int4 ? Grid{-8, 7, 6.7f, 9.1f} : Grid{-127, 127, 125.2f, 127.4f};
    float best = best_scale(weights, grid);
    *scale = narrow(splat(best))[0];
    for (int at = 0; at < kGroup; at += kLanes) {
        Floats steps = nearest_steps(load(weights + at) * (best == 0 ? 0 : 1 / best), grid);
        store(values + at, __builtin_convertvector(nearest_ints(steps), Bytes));
    }
}

}  // namespace
}  // namespace foredraft
