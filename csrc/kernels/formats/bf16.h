// bfloat16. A panel is [input][column % 16][column / 16], so that a shift and a mask widen both of its halves.
#pragma once

#include "../float_panels.h"

namespace foredraft {
namespace {

struct Bf16 {
    static constexpr char kName[] = "BF16";
    using Weight = uint16_t;

    static int place(int column) { return column % kHalfPanel * 2 + column / kHalfPanel; }
    static float to_float(Weight weight) { return __builtin_bit_cast(float, uint32_t(weight) << 16); }

    static INLINE Strip load_strip(const char* weights, int column) {
        Words both = load<Words>(weights + 4 * column);
        return {Floats(both << 16), Floats(both & 0xffff0000u)};
    }
};

}  // namespace
}  // namespace foredraft
