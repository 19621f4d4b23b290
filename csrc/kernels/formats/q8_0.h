// GGUF's Q8_0, which `quantize="int8"` also produces: signed bytes, with an fp16 scale for each group of 32.
// In a panel, each run of four bytes holds four consecutive inputs of one column.
#pragma once

#include "../integer_panels.h"

namespace foredraft {
namespace {

struct Q8_0 : HalfScales {
    static constexpr char kName[] = "Q8_0";
    static constexpr int kBits = 8;
    static constexpr int kOffset = kByteOffset, kLargest = 127 + kOffset;
    static constexpr Grid kGrid{-127, 127, 125.2f, 127.4f};

    static int8_t from_file(const char* values, int input) { return values[input]; }
    static uint32_t pack_run(const int8_t* values) { return load<uint32_t>(values); }
    static int from_run(uint32_t run, int input) { return int8_t(run >> 8 * input); }

    static INLINE Ints quad(Words runs, int) { return Ints(runs ^ kOffset * 0x01010101u); }
};

}  // namespace
}  // namespace foredraft
