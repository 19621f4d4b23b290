// A panel of quantised weights times some rows, which are quantised to 8 bits in the same groups. A group of weights
// stays in registers while every row passes by, so it is unpacked once. Within a group the sums are exact.
//
// A panel starts with an fp32 factor for each column, which keeps its scales within fp16's range. Each group then has
// its codes (see bit_planes.h), followed by the columns' fp16 scales.
//
// Besides what codes.h lists, the traits provide:
//   kScaleBytes                the size of the scale with which a file begins each group; `file_quad` gets the rest
//   row_factor(source, groups) a factor that brings the scales of a file's row within fp16's range
//   scale(source, factor)      a group's scale as a file stores it, over that factor and in fp16
//   kGrid, kZero               if it has a quantiser, the weights that it may choose (see quantize.h) and the code of 0
#pragma once

#include "codes.h"
#include "kernels.h"
#include "prefetch.h"
#include "quantize.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kHeld = kAccumulators / 12 > 1 ? 2 : 1;  // vectors of columns whose group the registers hold
constexpr int kPasses = kPanel / (kHeld * kLanes);
constexpr int kRowsAtOnce = 2 * kHeld;                 // enough sums to hide a product's latency

// The size of one group of one panel: its codes alone, and with its scales.
template <class Traits> constexpr int kCodeBytes = BitPlanes<Traits::kBits>::kBytes;
template <class Traits> constexpr int kGroupBytes = kCodeBytes<Traits> + 2 * kPanel;

template <class Traits> constexpr bool kSumsInShorts = kShortProducts && kQuadsInSum<Traits> >= kQuads;

// The traits that all formats with fp16 scales share.
struct HalfScales {
    static constexpr int kScaleBytes = 2;
    static float row_factor(const char*, int) { return 1; }
    static uint16_t scale(const char* source, float) { return load<uint16_t>(source); }
};

struct QuantizedGroup {
    int8_t values[kGroup];
    float scale;
    int32_t start;  // cancels the weights' offset
};

template <class Traits> INLINE void quantize_input(const Floats* values, QuantizedGroup& group) {
    group.scale = round_inputs<Traits>(values, kGroup, group.values);
    group.start = kSumsInShorts<Traits> ? start_of<Traits>(group.values, kQuads) : -Traits::kOffset * sum_of(group.values, kGroup);
}

// Adds one quad's products to a group's total.
template <class Traits> INLINE Ints add_quad(Ints total, Ints weights, Ints inputs) {
    return kSumsInShorts<Traits> ? dot2(total, weights, inputs) : dot4(total, weights, inputs);
}

template <class Traits> INLINE void add_total(float* sum, Ints total, Floats scales) {
    Ints whole = kSumsInShorts<Traits> ? multiplied(total, multiplier(splat(1))) : total;
    store(sum, fma(to_floats(whole), scales, load(sum)));
}

template <class Traits> INLINE Floats scales_of(const char* group, int column) {
    return widen(load<Halves>(group + kCodeBytes<Traits> + 2 * column));
}

// One row times one group of a panel, which it reads in the order of the addresses.
template <class Traits> INLINE void add_group(const QuantizedGroup& input, const char* group, float* sums, Prefetcher ahead) {
    constexpr int vectors = kPanel / kLanes, lines = kGroupBytes<Traits> / 64;
    Ints total[vectors];
    UNROLLED for (int v = 0; v < vectors; ++v) total[v] = splat(input.start);
    UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
        ahead.tick((quad + 1) * lines / kQuads - quad * lines / kQuads);
        Ints x = splat(load<int32_t>(input.values + 4 * quad));
        UNROLLED for (int v = 0; v < vectors; ++v)
            total[v] = add_quad<Traits>(total[v], Traits::bytes(BitPlanes<Traits::kBits>::quad(group, v * kLanes, quad)), x);
    }
    UNROLLED for (int v = 0; v < vectors; ++v)
        add_total<Traits>(sums + v * kLanes, total[v], scales_of<Traits>(group, v * kLanes) * input.scale);
}

// One group of kHeld vectors of columns.
template <class Traits> struct HeldWeights {
    static constexpr int kTicks = (kGroupBytes<Traits> / 64 + kPasses - 1) / kPasses;  // so that no line is skipped

    Ints quads[kQuads][kHeld];
    Floats scales[kHeld];

    INLINE HeldWeights(const char* group, int column) {
        UNROLLED for (int v = 0; v < kHeld; ++v) {
            scales[v] = scales_of<Traits>(group, column + v * kLanes);
            UNROLLED for (int index = 0; index < kQuads; ++index)
                quads[index][v] = Traits::bytes(BitPlanes<Traits::kBits>::quad(group, column + v * kLanes, index));
        }
    }

    // Ticks kTicks times, in between its products.
    template <int Rows> INLINE void apply(const QuantizedGroup* input, float* sums, Prefetcher& ahead) const {
        Ints total[Rows][kHeld];
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kHeld; ++v) total[r][v] = splat(input[r].start);
        UNROLLED for (int quad = 0; quad < kQuads; ++quad)
            UNROLLED for (int r = 0; r < Rows; ++r) {
                int done = quad * Rows + r;
                ahead.tick((done + 1) * kTicks / (kQuads * Rows) - done * kTicks / (kQuads * Rows));
                Ints x = splat(load<int32_t>(input[r].values + 4 * quad));
                UNROLLED for (int v = 0; v < kHeld; ++v) total[r][v] = add_quad<Traits>(total[r][v], quads[quad][v], x);
            }
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kHeld; ++v)
                add_total<Traits>(sums + r * kPanel + v * kLanes, total[r][v], scales[v] * input[r].scale);
    }
};

// Adds the panel's products, before its factors, to sums[rows][kPanel]. `Last` rows are left after the full tiles.
template <class Traits, int Last>
__attribute__((noinline)) void add_groups(const LinearJob& job, const char* weights, float* sums) {
    auto* input = static_cast<const QuantizedGroup*>(job.staged);
    int rows = job.rows, groups = job.blocks * (kBlock / kGroup);
    int ticks = ((rows - Last) / kRowsAtOnce + 1) * kPasses * HeldWeights<Traits>::kTicks;
    size_t step = (kGroupBytes<Traits> + ticks - 1) / ticks;
    for (int group = 0; group < groups; ++group, weights += kGroupBytes<Traits>, input += rows) {
        Prefetcher ahead{weights + kPrefetchDistance, step};
        ROLLED for (int column = 0; column < kPanel; column += kHeld * kLanes) {
            HeldWeights<Traits> held(weights, column);
            int row = 0;
            ROLLED for (; row < rows - Last; row += kRowsAtOnce)
                held.template apply<kRowsAtOnce>(input + row, sums + row * kPanel + column, ahead);
            held.template apply<Last>(input + row, sums + row * kPanel + column, ahead);
        }
    }
}

template <class Traits> struct IntegerPanels {
    static constexpr int kHeaderBytes = 4 * kPanel, kFileBytes = Traits::kScaleBytes + kGroup * Traits::kBits / 8;
    static constexpr Layout kLayout{Traits::kName, kGroup, kFileBytes, kHeaderBytes, kBlock / kGroup * kGroupBytes<Traits>,
                                    kGroup, sizeof(QuantizedGroup)};
    static constexpr auto widen_row = nullptr;

    static void pack_row(const char* source, int inputs, char* panel, int column) {
        float factor = Traits::row_factor(source, inputs / kGroup);
        store(panel + 4 * column, factor);
        for (int group = 0; group < inputs / kGroup; ++group, source += kFileBytes)
            write_group(panel, column, group, Traits::scale(source, factor),
                        [&](int quad) { return Traits::file_quad(source + Traits::kScaleBytes, 4 * quad); });
    }

    static void quantize(float* weights, int inputs, char* panel, int column) {
        store(panel + 4 * column, normalize_row(weights, inputs));
        for (int begin = 0; begin < inputs; begin += kGroup) {
            int8_t values[kGroup];
            uint16_t scale = quantize_group(Traits::kGrid, weights + begin, values);
            for (int8_t& value : values) value = int8_t(value + Traits::kZero);
            write_group(panel, column, begin / kGroup, scale, [&](int quad) { return load<uint32_t>(values + 4 * quad); });
        }
    }

    static constexpr auto quantize_row = [] {
        if constexpr (requires { Traits::kGrid; }) return quantize;
        else return nullptr;
    }();

    static void read_row(const char* panel, int column, int inputs, float* out) {
        float factor = load<float>(panel + 4 * column);
        for (int begin = 0; begin < inputs; begin += kGroup) {
            const char* group = panel + group_offset(begin / kGroup);
            float scale = widen(Halves{load<uint16_t>(group + scale_offset(column))})[0];
            float whole[kGroup];
            read_weights<Traits>(group, column, whole);
            for (int input = 0; input < lesser(kGroup, inputs - begin); ++input) out[begin + input] = whole[input] * scale * factor;
        }
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, const Floats* values) {
        for (int i = 0; i < kBlock / kGroup; ++i) {
            size_t place = size_t(block * (kBlock / kGroup) + i) * job.rows + row;
            quantize_input<Traits>(values + i * (kGroup / kLanes), static_cast<QuantizedGroup*>(job.staged)[place]);
        }
    }

    static void add_products(const LinearJob& job, const char* panel, float* sums) {
        with_constant<kRowsAtOnce>((job.rows - 1) % kRowsAtOnce + 1,
                                   [&]<int Last>() { add_groups<Traits, Last>(job, panel + kHeaderBytes, sums); });
    }

    // The same for one row and `streams` panels that lie `gap` bytes apart, into sums[streams][kPanel].
    static void add_streams(const LinearJob& job, const char* panel, int streams, size_t gap, float* sums) {
        auto* input = static_cast<const QuantizedGroup*>(job.staged);
        int distance = kPrefetchDistance / streams;
        for (int index = 0; index < job.blocks * (kBlock / kGroup); ++index)
            ROLLED for (int stream = 0; stream < streams; ++stream) {
                const char* group = panel + stream * gap + group_offset(index);
                add_group<Traits>(input[index], group, sums + stream * kPanel, {group + distance, 64});
            }
    }

    // Applies the columns' factors.
    static INLINE Floats finish(Floats sums, const char* panel, int column) { return sums * load(panel + 4 * column); }

private:
    static size_t group_offset(size_t group) { return kHeaderBytes + group * kGroupBytes<Traits>; }
    static int scale_offset(int column) { return kCodeBytes<Traits> + 2 * column; }

    template <class Quads> static INLINE void write_group(char* panel, int column, int index, uint16_t scale, Quads quad_at) {
        char* group = panel + group_offset(index);
        store(group + scale_offset(column), scale);
        BitPlanes<Traits::kBits>::pack(group, column, quad_at);
    }
};

}  // namespace
}  // namespace foredraft
