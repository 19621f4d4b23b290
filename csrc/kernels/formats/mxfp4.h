// MXFP4, in GGUF's layout: each group is a byte e, and then 32 four-bit floats that are multiplied by 2^(e - 127).
// Doubled, those floats are whole numbers, so the integer kernels serve. A panel holds the four-bit codes as Q4_0's does.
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

    // A value here is the code less 8, which is what Q4_0 packs.
    static constexpr auto from_file = Q4_0::from_file;
    static constexpr auto pack_run = Q4_0::pack_run;
    static int from_run(uint32_t run, int input) { return kDoubled[Q4_0::from_run(run, input) + 8] - kOffset; }

    static INLINE Ints quad(Words runs, int index) { return Ints(look_up(kDoubled, Words(Q4_0::quad(runs, index)))); }

private:
    static int exponent(const char* group) { return uint8_t(*group); }
    static float half_power(int exponent) { return __builtin_ldexpf(1, exponent - 128); }
};

}  // namespace
}  // namespace foredraft
