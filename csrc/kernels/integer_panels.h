// A panel of quantised weights times some rows, which are quantised to 8 bits in the same groups. A group of weights
// stays in registers while every row passes by, so it is unpacked once. Within a group the sums are exact.
#pragma once

#include "dot.h"
#include "functions.h"
#include "kernels.h"
#include "prefetch.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kQuads = kGroup / 4;
constexpr int kHeld = kAccumulators / 12 > 1 ? 2 : 1;  // vectors of columns whose group the registers hold
constexpr int kPasses = kPanel / (kHeld * kLanes);
constexpr int kRowsAtOnce = 2 * kHeld;                 // enough sums to hide a product's latency

// What the products see added to each weight.
constexpr int weight_offset(Format format) { return format == Format::int4 ? 8 : kByteOffset; }

struct QuantizedGroup {
    int8_t values[kGroup];
    float scale;
    int32_t start;  // cancels the weights' offset
};

// What must come to at most 127 steps. Rounding then takes a pair to 128 at most.
INLINE Floats extent(Floats values, Format format) {
    Floats sizes = magnitude(values);
    if (!kShortProducts || format == Format::int4) return sizes;
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    return sizes + Floats(Pairs(sizes) >> 32);
}

INLINE void quantize(const Floats* values, Format format, QuantizedGroup& group) {
    Floats largest{}, total{};
    for (int i = 0; i < kGroup / kLanes; ++i) largest = greater(largest, extent(values[i], format));
    float scale = group.scale = greater(max_lane(largest), 1e-30f) / 127;
    for (int i = 0; i < kGroup / kLanes; ++i) {
        Ints steps = lesser(greater(nearest_ints(values[i] * (1 / scale)), splat(-127)), splat(127));
        store(group.values + i * kLanes, __builtin_convertvector(steps, Bytes));
        total += to_floats(steps);
    }
    group.start = -weight_offset(format) * int32_t(sum_lanes(total));
}

// One group of kHeld vectors of columns.
template <Format format> struct HeldWeights {
    static constexpr bool kSumsInShorts = kShortProducts && format == Format::int4;
    static constexpr int kRuns = value_bytes(format) / (4 * kPanel);  // of four bytes for each column
    static constexpr int kTicks = (group_bytes(format) / 64 + kPasses - 1) / kPasses;  // so that no line is skipped

    Ints quads[kQuads][kHeld];
    Floats scales[kHeld];

    INLINE HeldWeights(const char* group, int column) {
        UNROLLED for (int v = 0; v < kHeld; ++v) {
            scales[v] = widen(load<Halves>(group + value_bytes(format) + 2 * (column + v * kLanes)));
            UNROLLED for (int run = 0; run < kRuns; ++run) {
                Words bytes = load<Words>(group + 4 * (run * kPanel + column + v * kLanes));
                if constexpr (format == Format::int8) {
                    quads[run][v] = Ints(bytes ^ kByteOffset * 0x01010101u);
                } else {
                    quads[2 * run][v] = Ints(bytes & 0x0f0f0f0fu);
                    quads[2 * run + 1][v] = Ints(bytes >> 4 & 0x0f0f0f0fu);
                }
            }
        }
    }

    // Ticks kTicks times, in between its products.
    template <int Rows> INLINE void apply(const QuantizedGroup* input, float* sums, Prefetcher& ahead) const {
        Ints total[Rows][kHeld];
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kHeld; ++v) total[r][v] = kSumsInShorts ? Ints{} : splat(input[r].start);
        UNROLLED for (int quad = 0; quad < kQuads; ++quad)
            UNROLLED for (int r = 0; r < Rows; ++r) {
                int done = quad * Rows + r;
                ahead.tick((done + 1) * kTicks / (kQuads * Rows) - done * kTicks / (kQuads * Rows));
                Ints x = splat(load<int32_t>(input[r].values + 4 * quad));
                UNROLLED for (int v = 0; v < kHeld; ++v)
                    total[r][v] = kSumsInShorts ? dot2(total[r][v], quads[quad][v], x) : dot4(total[r][v], quads[quad][v], x);
            }
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kHeld; ++v) {
                Ints whole = kSumsInShorts ? add_shorts(total[r][v]) + input[r].start : total[r][v];
                float* sum = sums + r * kPanel + v * kLanes;
                store(sum, fma(to_floats(whole), scales[v] * input[r].scale, load(sum)));
            }
    }
};

// Adds the panel's products, before its factors, to sums[rows][kPanel]. `Last` rows are left after the full tiles.
template <Format format, int Last>
__attribute__((noinline)) void add_groups(const LinearJob& job, const char* weights, float* sums) {
    auto* input = static_cast<const QuantizedGroup*>(job.staged);
    int rows = job.rows, groups = job.blocks * (kBlock / kGroup);
    int ticks = ((rows - Last) / kRowsAtOnce + 1) * kPasses * HeldWeights<format>::kTicks;
    size_t step = (group_bytes(format) + ticks - 1) / ticks;
    for (int group = 0; group < groups; ++group, weights += group_bytes(format), input += rows) {
        Prefetcher ahead{weights + kPrefetchDistance, step};
        ROLLED for (int column = 0; column < kPanel; column += kHeld * kLanes) {
            HeldWeights<format> held(weights, column);
            int row = 0;
            ROLLED for (; row < rows - Last; row += kRowsAtOnce)
                held.template apply<kRowsAtOnce>(input + row, sums + row * kPanel + column, ahead);
            held.template apply<Last>(input + row, sums + row * kPanel + column, ahead);
        }
    }
}

template <Format format> void add_integer_panel(const LinearJob& job, const char* panel, float* sums) {
    with_constant<kRowsAtOnce>((job.rows - 1) % kRowsAtOnce + 1,
                               [&]<int Last>() { add_groups<format, Last>(job, panel + factor_bytes(format), sums); });
}

}  // namespace
}  // namespace foredraft
