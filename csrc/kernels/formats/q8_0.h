// GGUF's Q8_0, which `quantize="int8"` also produces: signed bytes, with an fp16 scale for each group of 32.
#pragma once

#include "../integer_panels.h"

namespace foredraft {
namespace {

struct Q8_0 : SignedBytes, HalfScales {
    static constexpr char kName[] = "Q8_0";
    static constexpr Grid kGrid{-127, 127, 125.2f, 127.4f};
    static constexpr int kZero = 0;

    static INLINE uint32_t file_quad(const char* codes, int input) { return load<uint32_t>(codes + input); }
};

}  // namespace
}  // namespace foredraft
