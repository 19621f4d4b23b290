// The panels that `quantize` makes on a CPU: superblocks (see superblock_panels.h) whose 256 weights, like the inputs, have
// been through a Hadamard transform. Without it, one outlier among the inputs would coarsen all that share its step.
//
// Besides what codes.h lists, the traits provide:
//   quantize(weights, codes, scales)  fills a superblock's codes and any scales of its groups, and returns its factor
//   least_step(inputs, count)         the finest step to which these inputs may be rounded, or 0
#pragma once

#include "hadamard.h"
#include "superblock_panels.h"

namespace foredraft {
namespace {

template <class Traits> struct RotatedPanels : SuperblockPanels<Traits> {
    using Base = SuperblockPanels<Traits>;
    static constexpr Layout kLayout = [] {
        Layout layout = Base::kLayout;
        layout.balanced = true;
        return layout;
    }();
    static constexpr auto pack_row = nullptr;

    static void quantize_row(float* weights, int inputs, char* panel, int column) {
        hadamard<kSuperblock>(weights, inputs);
        for (float* end = weights + inputs; weights < end; weights += kSuperblock, panel += Base::kBytes) {
            int8_t codes[kSuperblock], scales[kGroups];
            float factor = Traits::quantize(weights, codes, scales);
            Base::pack_codes(panel, column, [&](int input) { return load<uint32_t>(codes + input); });
            Base::pack_scales(panel, column, &factor, [&](int sub) { return scales[sub]; });
        }
    }

    static void read_row(const char* panel, int column, int inputs, float* out) {
        Base::read_row(panel, column, inputs, out);
        hadamard<kSuperblock>(out, inputs);
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, float* values) {
        hadamard<kSuperblock>(values, kSuperblock);
        Base::stage_block(job, row, block, values, Traits::least_step(values, kSuperblock));
    }
};

}  // namespace
}  // namespace foredraft
