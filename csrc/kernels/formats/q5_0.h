// GGUF's Q5_0: weights from -16 to 15. A file has the 32 fifth bits of a group, and then the others as Q4_0 has them.
#pragma once

#include "q4_0.h"

namespace foredraft {
namespace {

struct Q5_0 : PlainCodes<5, 16>, HalfScales {
    static constexpr char kName[] = "Q5_0";

    static INLINE uint32_t file_quad(const char* codes, int input) {
        uint32_t one_in_each_byte = (load<uint32_t>(codes) >> input & 15) * 0x204081u & in_each_byte(1);
        return Q4_0::file_quad(codes + 4, input) | one_in_each_byte << 4;
    }
};

}  // namespace
}  // namespace foredraft
