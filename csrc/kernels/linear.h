// Linear layers. Weights stream from memory once, a block at a time, and every row is applied to a block while it
// is in the first-level cache. The next block is fetched meanwhile, so a few rows cost what one row costs.
#pragma once

#include "kernels.h"
#include "functions.h"
#include "tiles.h"

namespace foredraft {
namespace {

// A strip is one vector of columns from each half of the panel.
constexpr int kStrips = kHalfPanel / kLanes;
constexpr int kTileRows = kAccumulators / 2;
constexpr int kPrefetchDistance = 4096;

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

// Requests weights at an even pace. Bursts would stall the arithmetic, and pauses would idle the memory.
struct Prefetcher {
    const char* next;
    size_t step;

    INLINE void tick() {
        __builtin_prefetch(next, 0, 2);
        next += step;
    }
};

// ---- Staging: normalise a row, and put it where the tiles read it ---------------------------------------------

struct QuantizedGroup {
    int8_t values[kGroup];
    float scale;
    int32_t start;  // cancels dot4's offset
};

// What must come to at most 127 steps. Rounding then takes a pair to 128 at most.
INLINE Floats extent(Floats values) {
    Floats sizes = magnitude(values);
    if constexpr (!kDotSaturates) return sizes;
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    return sizes + Floats(Pairs(sizes) >> 32);
}

INLINE void quantize(const Floats* values, QuantizedGroup& group) {
    Floats largest{}, total{};
    for (int i = 0; i < kGroup / kLanes; ++i) largest = greater(largest, extent(values[i]));
    group.scale = greater(max_lane(largest), 1e-30f) / 127;
    for (int i = 0; i < kGroup / kLanes; ++i) {
        Ints steps = lesser(greater(nearest_ints(values[i] * (1 / group.scale)), splat(-127)), splat(127));
        store(group.values + i * kLanes, __builtin_convertvector(steps, Bytes));
        total += to_floats(steps);
    }
    group.start = -kDotOffset * int32_t(sum_lanes(total));
}

void stage(const LinearJob& job, int row) {
    const float* input = job.input + row * job.input_stride;
    float scale = job.norm ? inverse_rms(input, job.inputs, job.eps) : 1;
    for (int block = 0; block < job.blocks; ++block) {
        Floats values[kBlock / kLanes];
        UNROLLED for (int i = 0; i < kBlock / kLanes; ++i) {
            int at = block * kBlock + i * kLanes;
            values[i] = load_within(input, at, job.inputs);
            if (job.norm) values[i] = values[i] * scale * load_within(job.norm, at, job.inputs);
        }
        size_t place = size_t(block) * job.rows + row;
        if (job.format == Format::int8) {
            QuantizedGroup* groups = static_cast<QuantizedGroup*>(job.staged) + place * (kBlock / kGroup);
            for (int i = 0; i < kBlock / kGroup; ++i) quantize(values + i * (kGroup / kLanes), groups[i]);
        } else {
            __builtin_memcpy(static_cast<float*>(job.staged) + place * kBlock, values, sizeof values);
        }
    }
}

// ---- Tiles: add one block's products to sums[Rows][kPanel], for some strips from `column` on ------------------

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

constexpr int kTicksPerQuad = 3;  // enough that no cache line is skipped

template <int Rows, int Strips>
INLINE void int8_tile(const char* weights, const QuantizedGroup* input, float* sums, int column, Prefetcher ahead) {
    constexpr int groups = kBlock / kGroup;
    ROLLED for (int group = 0; group < groups; ++group, ++input, weights += kGroupBytes) {
        Ints low[Rows][Strips], high[Rows][Strips];
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int s = 0; s < Strips; ++s) low[r][s] = high[r][s] = splat(input[r * groups].start);
        ROLLED for (int k = 0; k < kGroup; k += 4) {
            UNROLLED for (int i = 0; i < kTicksPerQuad; ++i) ahead.tick();
            UNROLLED for (int s = 0; s < Strips; ++s) {
                const char* quads = weights + k * kPanel + 4 * (column + s * kLanes);
                Ints low_weights = load<Ints>(quads), high_weights = load<Ints>(quads + 4 * kHalfPanel);
                UNROLLED for (int r = 0; r < Rows; ++r) {
                    Ints x = splat(load<int32_t>(input[r * groups].values + k));
                    low[r][s] = dot4(low[r][s], low_weights, x);
                    high[r][s] = dot4(high[r][s], high_weights, x);
                }
            }
        }
        UNROLLED for (int s = 0; s < Strips; ++s) {
            Strip scales = load_strip<Format::bf16>(weights + kGroup * kPanel, column + s * kLanes);
            UNROLLED for (int r = 0; r < Rows; ++r) {
                float* sum = sums + r * kPanel + column + s * kLanes;
                float scale = input[r * groups].scale;
                store(sum, fma(to_floats(low[r][s]), scales.low * scale, load(sum)));
                store(sum + kHalfPanel, fma(to_floats(high[r][s]), scales.high * scale, load(sum + kHalfPanel)));
            }
        }
    }
}

// Applies one block to Rows staged rows from `place` on, and prefetches `share` bytes from `ahead`.
template <Format format, int Rows>
__attribute__((noinline)) void apply_block(const char* weights, const void* staged, size_t place, float* sums,
                                           const char* ahead, size_t share) {
    constexpr int strips = strips_for(Rows), passes = kStrips / strips;
    constexpr int ticks = format == Format::int8 ? kBlock / 4 * kTicksPerQuad : kBlock;
    ROLLED for (int pass = 0; pass < passes; ++pass) {
        Prefetcher prefetcher{ahead + pass * share / passes, (share + passes * ticks - 1) / (passes * ticks)};
        int column = pass * strips * kLanes;
        if constexpr (format == Format::int8) {
            auto* input = static_cast<const QuantizedGroup*>(staged) + place * (kBlock / kGroup);
            int8_tile<Rows, strips>(weights, input, sums, column, prefetcher);
        } else {
            auto* input = static_cast<const float*>(staged) + place * kBlock;
            float_tile<format, Rows, strips>(weights, input, sums, column, prefetcher);
        }
    }
}

// ---- Panels ---------------------------------------------------------------------------------------------------

template <Format format> void accumulate(const LinearJob& job, int panel, float* sums) {
    constexpr size_t bytes = block_bytes(format);
    const char* weights = job.weights + size_t(panel) * job.blocks * bytes;
    Tiles<format == Format::int8 ? kTileRows * 2 / 3 : kTileRows> tiles(job.rows);
    size_t share = (bytes + tiles.count - 1) / tiles.count;
    for (int block = 0; block < job.blocks; ++block, weights += bytes) {
        const char* ahead = weights + kPrefetchDistance;
        tiles.each([&]<int Rows>(int row) {
            size_t place = size_t(block) * job.rows + row;
            apply_block<format, Rows>(weights, job.staged, place, sums + row * kPanel, ahead, share);
            ahead += share;
        });
    }
}

void multiply(const LinearJob& job, int panel) {
    alignas(64) float sums[kMaxLinearRows * kPanel];
    for (int row = 0; row < job.rows; ++row)
        UNROLLED for (int column = 0; column < kPanel; column += kLanes)
            store(sums + row * kPanel + column, job.bias ? load(job.bias + panel * kPanel + column) : Floats{});

    switch (job.format) {
        case Format::bf16: accumulate<Format::bf16>(job, panel, sums); break;
        case Format::f16: accumulate<Format::f16>(job, panel, sums); break;
        case Format::f32: accumulate<Format::f32>(job, panel, sums); break;
        case Format::int8: accumulate<Format::int8>(job, panel, sums); break;
    }

    int width = job.gated ? kHalfPanel : kPanel;
    for (int row = 0; row < job.rows; ++row)
        for (int column = 0; column < width; column += kLanes) {
            const float* sum = sums + row * kPanel + column;
            Floats value = job.gated ? silu(load(sum)) * load(sum + kHalfPanel) : load(sum);
            size_t at = row * job.output_stride + panel * width + column;
            store(job.output + at, job.residual ? value + load(job.residual + at) : value);
        }
}

}  // namespace
}  // namespace foredraft
