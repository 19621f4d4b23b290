// GGUF's IQ4_NL and IQ4_XS, whose codes of 4 bits choose among 16 weights that lie closer together near zero.
#pragma once

#include "k_quants.h"
#include "q4_0.h"

namespace foredraft {
namespace {

struct Iq4Codes {
    static constexpr int kBits = 4, kOffset = kByteOffset ? 127 : 0, kLargest = 113 + kOffset;

    static INLINE Ints bytes(Words quads) {
        static constexpr int8_t weights[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
        uint8_t table[16];
        UNROLLED for (int code = 0; code < 16; ++code) table[code] = uint8_t(weights[code] + kOffset);
        return Ints(look_up(table, quads));
    }
};

// It is laid out as Q4_0 is.
struct IQ4_NL : Iq4Codes, HalfScales {
    static constexpr char kName[] = "IQ4_NL";
    static constexpr auto file_quad = Q4_0::file_quad;
};

// The factor, the high 2 and low 4 bits of 8 scales, and 128 bytes of codes.
struct IQ4_XS : Iq4Codes {
    static constexpr char kName[] = "IQ4_XS";
    static constexpr int kFileBytes = 136, kSubBlock = 32, kFactorAt = 0;
    static INLINE uint32_t file_quad(const char* block, int input) { return stretch_quad(block + 8, input, 4, 16); }
    static INLINE int scale(const char* block, int sub) {
        return (bits_at(block + 4 + sub / 2, sub % 2 * 4, 4) | bits_at(block + 2 + sub / 4, sub % 4 * 2, 2) << 4) - 32;
    }
};

}  // namespace
}  // namespace foredraft
