// GGUF's Q8_0, which `quantize="int8"` also produces: signed bytes, with an fp16 scale for each group of 32.
#pragma once

#include "../integer_panels.h"

namespace foredraft {
namespace {

struct Q8_0 : HalfScales {
    static constexpr char kName[] = "Q8_0";
    static constexpr int kBits = 8, kOffset = kByteOffset, kLargest = 127 + kOffset;
    static constexpr Grid kGrid{-127, 127, 125.2f, 127.4f};
    static constexpr int kZero = 0;

    static INLINE uint32_t file_quad(const char* codes, int input) { return load<uint32_t>(codes + input); }
    static INLINE Ints bytes(Words quads) { return Ints(quads ^ in_each_byte(kOffset)); }
};

}  // namespace
}  // namespace foredraft
