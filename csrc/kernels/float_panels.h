// A panel of float weights times some rows. A tile of sums stays in registers while a block of weights passes by.
//
// The traits of a float format provide:
//   kName, Weight                 its name, and a type of the size of one weight
//   place(column)                 where a column lies among the kPanel weights of one input
//   to_float(weight)
//   load_strip(weights, column)   the strip at `column`, from the weights of one input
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

INLINE Strip load_floats(const char* from, int column) {
    return {load(from + 4 * column), load(from + 4 * (kHalfPanel + column))};
}

// Adds the products of so many of a block's inputs to sums[Rows][kPanel], for some strips from `column` on.
template <class Traits, int Rows, int Strips, int Inputs>
INLINE void float_tile(const char* weights, const float* input, float* sums, int column, Prefetcher ahead) {
    Strip sum[Rows][Strips];
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int s = 0; s < Strips; ++s)
            sum[r][s] = load_floats(reinterpret_cast<char*>(sums + r * kPanel), column + s * kLanes);
    _Pragma("GCC unroll 2") for (int k = 0; k < Inputs; ++k, weights += kPanel * sizeof(typename Traits::Weight)) {
        ahead.tick();
        UNROLLED for (int s = 0; s < Strips; ++s) {
            Strip weight = Traits::load_strip(weights, column + s * kLanes);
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

// The same for all strips, while it prefetches `share` bytes from `ahead`.
template <class Traits, int Rows, int Inputs>
INLINE void add_strips(const char* weights, const float* input, float* sums, const char* ahead, size_t share) {
    constexpr int strips = strips_for(Rows), passes = kStrips / strips;
    ROLLED for (int pass = 0; pass < passes; ++pass) {
        Prefetcher prefetcher{ahead + pass * share / passes, (share + passes * Inputs - 1) / (passes * Inputs)};
        float_tile<Traits, Rows, strips, Inputs>(weights, input, sums, pass * strips * kLanes, prefetcher);
    }
}

template <class Traits, int Rows>
__attribute__((noinline)) void apply_block(const char* weights, const float* input, float* sums, const char* ahead, size_t share) {
    add_strips<Traits, Rows, kBlock>(weights, input, sums, ahead, share);
}

template <class Traits> struct FloatPanels {
    using Weight = typename Traits::Weight;
    static constexpr size_t kSize = sizeof(Weight), kBlockBytes = kBlock * kPanel * kSize;
    static constexpr Layout kLayout{Traits::kName, 1, kSize, 0, kBlockBytes, kBlock, kBlock * sizeof(float),
                                    lesser(8, kTileRows)};  // more rows wait for arithmetic, and streams only slow them
    static constexpr auto quantize_row = nullptr;

    static void pack_row(const char* source, int inputs, char* panel, int column) {
        char* first = panel + Traits::place(column) * kSize;
        for (size_t i = 0; i < size_t(inputs); ++i) store(first + i * kPanel * kSize, load<Weight>(source + i * kSize));
    }

    static void widen_row(const char* source, int inputs, float* out) {
        for (size_t i = 0; i < size_t(inputs); ++i) out[i] = Traits::to_float(load<Weight>(source + i * kSize));
    }

    static void read_row(const char* panel, int column, int inputs, float* out) {
        const char* first = panel + Traits::place(column) * kSize;
        for (size_t i = 0; i < size_t(inputs); ++i) out[i] = Traits::to_float(load<Weight>(first + i * kPanel * kSize));
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, const float* values) {
        size_t place = size_t(block) * job.rows + row;
        __builtin_memcpy(static_cast<float*>(job.staged) + place * kBlock, values, kBlock * sizeof(float));
    }

    // Adds the panel's products to sums[rows][kPanel].
    static void add_products(const LinearJob& job, const char* weights, float* sums) {
        auto* input = static_cast<const float*>(job.staged);
        LargeTiles<kTileRows, kLayout.streamed_rows> tiles(job.rows);
        size_t share = (kBlockBytes + tiles.count - 1) / tiles.count;
        for (int block = 0; block < job.blocks; ++block, weights += kBlockBytes, input += job.rows * kBlock) {
            const char* ahead = weights + kPrefetchDistance;
            tiles.each([&]<int Rows>(int row) {
                apply_block<Traits, Rows>(weights, input + row * kBlock, sums + row * kPanel, ahead, share);
                ahead += share;
            });
        }
    }

    // The same for one tile of rows and several panels, into sums[streams][Rows][kPanel].
    template <int Rows> __attribute__((noinline)) static void add_streams(const LinearJob& job, Streams streams, float* sums) {
        constexpr int inputs = 16, bytes = inputs * kPanel * kSize;  // of one turn
        for (int at = 0; at < job.blocks * kBlock; at += inputs, streams.first += bytes) {
            const float* input = static_cast<const float*>(job.staged) + at / kBlock * Rows * kBlock + at % kBlock;
            ROLLED for (int stream = 0; stream < streams.count; ++stream)
                add_strips<Traits, Rows, inputs>(streams[stream], input, sums + stream * Rows * kPanel, streams.ahead(stream), bytes);
        }
    }

    static INLINE Floats finish(Floats sums, const char*, int) { return sums; }
};

}  // namespace
}  // namespace foredraft
