// IEEE single precision. A panel is [input][column].
#pragma once

#include "../float_panels.h"

namespace foredraft {
namespace {

struct F32 {
    static constexpr char kName[] = "F32";
    using Weight = float;

    static int place(int column) { return column; }
    static float to_float(Weight weight) { return weight; }

    static INLINE Strip load_strip(const char* weights, int column) { return load_floats(weights, column); }
};

}  // namespace
}  // namespace foredraft
