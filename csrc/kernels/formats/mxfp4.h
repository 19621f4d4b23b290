// MXFP4, in GGUF's layout: each group is a byte e, and then 32 four-bit floats that are multiplied by 2^(e - 127).
// Doubled, those floats are whole numbers, so the integer kernels serve.
#pragma once

#include "q4_0.h"

namespace foredraft {
namespace {

struct Mxfp4 {
    static constexpr char kName[] = "MXFP4";
    static constexpr int kBits = 4, kScaleBytes = 1;
    static constexpr int kOffset = 12, kLargest = 24;
    static constexpr uint8_t kDoubled[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // plus kOffset

    // The row's largest scale becomes 2^15. A group whose scale is below 2^-39 of that is lost.
    static float row_factor(const char* source, int groups) {
        int largest = 32;
        for (int group = 0; group < groups; ++group) largest = greater(largest, exponent(source + group * (1 + kGroup / 2)));
        return half_power(largest - 15);
    }

    static uint16_t scale(const char* source, float factor) { return narrow(splat(half_power(exponent(source)) / factor))[0]; }

    static constexpr auto file_quad = Q4_0::file_quad;
    static INLINE Ints bytes(Words quads) { return Ints(look_up(kDoubled, quads)); }

private:
    static int exponent(const char* group) { return uint8_t(*group); }
    static float half_power(int exponent) { return __builtin_ldexpf(1, exponent - 128); }
};

}  // namespace
}  // namespace foredraft
