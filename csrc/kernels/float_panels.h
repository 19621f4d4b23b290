// A panel of float weights times some rows. A tile of sums stays in registers while a block of weights passes by.
#pragma once

#include "kernels.h"
#include "prefetch.h"
#include "tiles.h"

namespace foredraft {
namespace {

// A strip is one vector of columns from each half of the panel.
constexpr int kStrips = kHalfPanel / kLanes;
constexpr int kTileRows = kAccumulators / 2;

// As many strips at once as a tile of this height has registers for.
constexpr int strips_for(int rows) {
    int strips = kStrips;
    while (strips > 1 && 2 * strips * (rows + 1) > kAccumulators + 2) strips /= 2;
    return strips;
}

struct Strip {
    Floats low, high;
};

// Reads the strip at `column` from one input's weights.
template <Format format> INLINE Strip load_strip(const char* weights, int column) {
    if constexpr (format == Format::bf16) {
        Words both = load<Words>(weights + 4 * column);
        return {Floats(both << 16), Floats(both & 0xffff0000u)};
    } else if constexpr (format == Format::f16) {
        return {widen(load<Halves>(weights + 2 * column)), widen(load<Halves>(weights + 2 * (kHalfPanel + column)))};
    } else {
        return {load(weights + 4 * column), load(weights + 4 * (kHalfPanel + column))};
    }
}

// Adds one block's products to sums[Rows][kPanel], for some strips from `column` on.
template <Format format, int Rows, int Strips>
INLINE void float_tile(const char* weights, const float* input, float* sums, int column, Prefetcher ahead) {
    Strip sum[Rows][Strips];
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int s = 0; s < Strips; ++s)
            sum[r][s] = load_strip<Format::f32>(reinterpret_cast<char*>(sums + r * kPanel), column + s * kLanes);
    _Pragma("GCC unroll 2") for (int k = 0; k < kBlock; ++k, weights += block_bytes(format) / kBlock) {
        ahead.tick();
        UNROLLED for (int s = 0; s < Strips; ++s) {
            Strip weight = load_strip<format>(weights, column + s * kLanes);
            UNROLLED for (int r = 0; r < Rows; ++r) {
                Floats x = splat(input[r * kBlock + k]);
                sum[r][s] = {fma(x, weight.low, sum[r][s].low), fma(x, weight.high, sum[r][s].high)};
            }
        }
    }
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int s = 0; s < Strips; ++s) {
            store(sums + r * kPanel + column + s * kLanes, sum[r][s].low);
            store(sums + r * kPanel + kHalfPanel + column + s * kLanes, sum[r][s].high);
        }
}

// Applies one block to Rows staged rows, and prefetches `share` bytes from `ahead`.
template <Format format, int Rows>
__attribute__((noinline)) void apply_block(const char* weights, const float* input, float* sums, const char* ahead,
                                           size_t share) {
    constexpr int strips = strips_for(Rows), passes = kStrips / strips;
    ROLLED for (int pass = 0; pass < passes; ++pass) {
        Prefetcher prefetcher{ahead + pass * share / passes, (share + passes * kBlock - 1) / (passes * kBlock)};
        float_tile<format, Rows, strips>(weights, input, sums, pass * strips * kLanes, prefetcher);
    }
}

// Adds the panel's products to sums[rows][kPanel].
template <Format format> void add_float_panel(const LinearJob& job, const char* weights, float* sums) {
    constexpr size_t bytes = block_bytes(format);
    auto* input = static_cast<const float*>(job.staged);
    Tiles<kTileRows> tiles(job.rows);
    size_t share = (bytes + tiles.count - 1) / tiles.count;
    for (int block = 0; block < job.blocks; ++block, weights += bytes, input += job.rows * kBlock) {
        const char* ahead = weights + kPrefetchDistance;
        tiles.each([&]<int Rows>(int row) {
            apply_block<format, Rows>(weights, input + row * kBlock, sums + row * kPanel, ahead, share);
            ahead += share;
        });
    }
}

}  // namespace
}  // namespace foredraft
