// GGUF's Q4_0, which `quantize="int4"` also produces: values from -8 to 7, stored plus 8, with an fp16 scale for each
// group of 32. In a panel, each run of four bytes holds eight consecutive inputs of one column: the first four in the
// low halves of the bytes, and the next four in the high halves.
#pragma once

#include "../integer_panels.h"

namespace foredraft {
namespace {

struct Q4_0 : HalfScales {
    static constexpr char kName[] = "Q4_0";
    static constexpr int kBits = 4;
    static constexpr int kOffset = 8, kLargest = 15;
    static constexpr Grid kGrid{-8, 7, 6.7f, 9.1f};

    // A file keeps the first 16 inputs of a group in the low halves of its bytes.
    static int8_t from_file(const char* values, int input) { return (values[input % 16] >> input / 16 * 4 & 15) - 8; }

    static uint32_t pack_run(const int8_t* values) {
        uint32_t run = 0;
        for (int input = 0; input < 8; ++input) run |= uint32_t(values[input] + 8) << shift(input);
        return run;
    }

    static int from_run(uint32_t run, int input) { return int(run >> shift(input) & 15) - 8; }

    static INLINE Ints quad(Words runs, int index) { return Ints(runs >> 4 * index & 0x0f0f0f0fu); }

private:
    static int shift(int input) { return input % 4 * 8 + input / 4 * 4; }
};

}  // namespace
}  // namespace foredraft
