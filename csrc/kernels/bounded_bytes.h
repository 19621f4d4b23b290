// Signed bytes with one scale for many, as Q8_H has its weights and the 8-bit cache its keys.
//
// Where products are added in 16 bits, each half of a lane adds up a run of quads before it is widened. By Cauchy and
// Schwarz, such a sum is at most the norm of its weights times that of its inputs, so both are rounded coarsely enough for
// it to fit. After a Hadamard transform, that seldom costs any precision.
#pragma once

#include "codes.h"
#include "quantize.h"

namespace foredraft {
namespace {

struct BoundedBytes : SignedBytes {
    static constexpr int kRun = 4, kRunInputs = 4 * kRun;
    static constexpr float kWeightNorm = 208, kInputNorm = 32767 / kWeightNorm;

    // The largest sum of `term(value)` over the values that meet in half a lane.
    template <class Term> static INLINE float largest_sum(const float* values, int count, Term term) {
        using Quad = float __attribute__((vector_size(16)));
        Quad largest{};
        for (int run = 0; run < count; run += kRunInputs) {
            Quad sums = term(load<Quad>(values + run));
            UNROLLED for (int quad = 1; quad < kRun; ++quad) sums += term(load<Quad>(values + run + 4 * quad));
            largest = greater(largest, sums + __builtin_shufflevector(sums, sums, 1, 0, 3, 2));
        }
        return greater(largest[0], largest[2]);
    }

    // The finest step to which these inputs may be rounded.
    static float least_step(const float* inputs, int count) { return kShortProducts ? step_within(kInputNorm, inputs, count) : 0; }

    // Returns the scale of the codes. Like them, it is the same on every CPU.
    static float quantize(const float* weights, int count, int8_t* codes) {
        float scale = greater(largest_size(weights, count) / 127, step_within(kWeightNorm, weights, count));
        round_weights(weights, count, scale, {-127, 127}, codes);
        return scale;
    }

private:
    // Rounding the 8 numbers of a sum adds at most half the root of 8 to their norm.
    static float step_within(float norm, const float* values, int count) {
        return __builtin_sqrtf(largest_sum(values, count, [](auto each) { return each * each; })) / (norm - 1.5f);
    }
};

}  // namespace
}  // namespace foredraft
