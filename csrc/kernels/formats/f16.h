// IEEE half precision. A panel is [input][column].
#pragma once

#include "../float_panels.h"

namespace foredraft {
namespace {

struct F16 {
    static constexpr char kName[] = "F16";
    using Weight = uint16_t;

    static int place(int column) { return column; }
    static float to_float(Weight weight) { return widen(Halves{weight})[0]; }

    static INLINE Strip load_strip(const char* weights, int column) {
        return {widen(load<Halves>(weights + 2 * column)), widen(load<Halves>(weights + 2 * (kHalfPanel + column)))};
    }
};

}  // namespace
}  // namespace foredraft
