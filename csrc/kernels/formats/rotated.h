// What `quantize` makes on a CPU of a matrix whose inputs are whole superblocks. No file has these formats.
#pragma once

#include "../bounded_bytes.h"
#include "../rotated_panels.h"

namespace foredraft {
namespace {

struct Rotated {
    static constexpr bool kFloatFactor = true;
    static constexpr int kFileBytes = 0;
};

// Signed bytes, with nothing but the factor.
struct Q8_H : Rotated, BoundedBytes {
    static constexpr char kName[] = "Q8_H";
    static constexpr int kSubBlock = kSuperblock;

    static float quantize(const float* weights, int8_t* codes, int8_t*) { return BoundedBytes::quantize(weights, kSuperblock, codes); }
};

// Weights from -8 to 7, times a scale from -15 to 15 for each group, so that their product fits a byte.
struct Q4_H : Rotated, PlainCodes<4, 8> {
    static constexpr char kName[] = "Q4_H";
    static constexpr int kSubBlock = kGroup;
    static constexpr bool kFitsBytes = true;
    static constexpr Grid kGrid{-8, 7};

    static float least_step(const float*, int) { return 0; }

    // The factor lets the largest weight be -8 times the largest scale. Each group tries every scale of the right sign.
    static float quantize(float* weights, int8_t* codes, int8_t* scales) {
        float factor = greater(largest_size(weights, kSuperblock), 1e-30f) / (8 * 15), wanted = 0, found = 0;
        for (int i = 0; i < kSuperblock; ++i) weights[i] /= factor;
        for (int group = 0; group < kGroups; ++group, weights += kGroup, codes += kGroup) {
            float sign = peak_of(weights, kGroup) > 0 ? -1 : 1, candidates[kCandidates];
            for (int i = 0; i < kCandidates; ++i) candidates[i] = sign * float(i);
            float scale = best_scale(weights, kGrid, candidates, [](float) { return 1; });
            scales[group] = int8_t(scale);
            round_weights(weights, kGroup, scale, kGrid, codes);
            for (int i = 0; i < kGroup; ++i) wanted += weights[i] * weights[i], found += weights[i] * scale * codes[i], codes[i] += kOffset;
        }
        return found > 0 ? factor * (wanted / found) : 0;  // The least error alone would shrink the weights.
    }
};

}  // namespace
}  // namespace foredraft
