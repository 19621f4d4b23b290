// GGUF's Q4_0, which `quantize="int4"` also produces: weights from -8 to 7, with an fp16 scale for each group of 32.
#pragma once

#include "../integer_panels.h"

namespace foredraft {
namespace {

struct Q4_0 : PlainCodes<4, 8>, HalfScales {
    static constexpr char kName[] = "Q4_0";
    static constexpr Grid kGrid{-8, 7, 6.7f, 9.1f};
    static constexpr int kZero = 8;

    // A file keeps the first 16 inputs of a group in the low halves of its bytes.
    static INLINE uint32_t file_quad(const char* codes, int input) { return bit_fields(codes + input % 16, input / 16 * 4, 4); }
};

}  // namespace
}  // namespace foredraft
