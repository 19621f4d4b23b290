// The table of weight formats. A new format is a traits header in formats/, a line here, and a member of the Python
// enum DType. float_panels.h, integer_panels.h and superblock_panels.h say what their traits must provide.
#pragma once

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"
#include "formats/iq4.h"
#include "formats/k_quants.h"
#include "formats/mxfp4.h"
#include "formats/q4_0.h"
#include "formats/q5_0.h"
#include "formats/q8_0.h"
#include "formats/rotated.h"
#include "linear.h"

namespace foredraft {
namespace {

template <class Panels> constexpr Format describe() {
    return {Panels::kLayout,  Panels::pack_row, Panels::widen_row, Panels::quantize_row,
            Panels::read_row, stage<Panels>,    multiply<Panels>};
}

constexpr Format kFormats[] = {
    describe<FloatPanels<Bf16>>(),
    describe<FloatPanels<F16>>(),
    describe<FloatPanels<F32>>(),
    describe<IntegerPanels<Q8_0>>(),
    describe<IntegerPanels<Q4_0>>(),
    describe<IntegerPanels<Mxfp4>>(),
    describe<IntegerPanels<Q5_0>>(),
    describe<IntegerPanels<IQ4_NL>>(),
    describe<SuperblockPanels<Q2_K>>(),
    describe<SuperblockPanels<Q3_K>>(),
    describe<SuperblockPanels<Q4_K>>(),
    describe<SuperblockPanels<Q5_K>>(),
    describe<SuperblockPanels<Q6_K>>(),
    describe<SuperblockPanels<IQ4_XS>>(),
    describe<RotatedPanels<Q8_H>>(),
    describe<RotatedPanels<Q4_H>>(),
};

}  // namespace
}  // namespace foredraft
