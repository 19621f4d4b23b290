// The Walsh-Hadamard transform, which turns a vector so that an outlier is spread over all its numbers. Products of
// turned vectors are unchanged, and one scale then suits many numbers (QuaRot, Ashkboos et al., 2024).
#pragma once

#include "simd.h"

namespace foredraft {
namespace {

template <int Width> INLINE Floats hadamard_of_lanes(Floats value) {
    if constexpr (Width > 1) {
        value = hadamard_of_lanes<Width / 2>(value);
        Floats partners, signs;
        UNROLLED for (int lane = 0; lane < kLanes; ++lane) partners[lane] = value[lane ^ Width / 2], signs[lane] = lane & Width / 2 ? -1 : 1;
        value = fma(value, signs, partners);
    }
    return value;
}

// Transforms each Size numbers of values[count] in place. It is its own inverse, and has the same bits on every CPU.
template <int Size> void hadamard(float* values, int count) {
    static_assert(Size >= kLanes && (Size & (Size - 1)) == 0);
    for (int at = 0; at < count; at += kLanes) store(values + at, hadamard_of_lanes<kLanes>(load(values + at) * (1 / __builtin_sqrtf(Size))));
    for (int width = kLanes; width < Size; width *= 2)
        for (float* pair = values; pair < values + count; pair += 2 * width)
            for (float* low = pair; low < pair + width; low += kLanes) {
                Floats a = load(low), b = load(low + width);
                store(low, a + b), store(low + width, a - b);
            }
}

}  // namespace
}  // namespace foredraft
