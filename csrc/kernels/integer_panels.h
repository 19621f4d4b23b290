// A panel of quantised weights times some rows, which are quantised to 8 bits in the same groups. Within a group
// the sums are exact, and every row adds up its groups in the same order.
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

#include "products.h"
#include "quantize.h"
#include "tiles.h"

namespace foredraft {
namespace {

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

template <class Traits> INLINE void quantize_input(const float* values, QuantizedGroup& group) {
    group.scale = round_inputs<Traits>(values, kGroup, group.values);
    group.start = kSumsInShorts<Traits> ? start_of<Traits>(group.values, kQuads) : -Traits::kOffset * sum_of(group.values, kGroup);
}

template <class Traits> struct IntegerPanels {
    static constexpr int kHeaderBytes = 4 * kPanel, kFileBytes = Traits::kScaleBytes + kGroup * Traits::kBits / 8;
    static constexpr Layout kLayout{Traits::kName, kGroup, kFileBytes, kHeaderBytes, kBlock / kGroup * kGroupBytes<Traits>,
                                    kGroup, sizeof(QuantizedGroup), kStreamedRows<Traits>};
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

    static INLINE void stage_block(const LinearJob& job, int row, int block, const float* values) {
        for (int i = 0; i < kBlock / kGroup; ++i) {
            size_t place = size_t(block * (kBlock / kGroup) + i) * job.rows + row;
            quantize_input<Traits>(values + i * kGroup, static_cast<QuantizedGroup*>(job.staged)[place]);
        }
    }

    // Adds the panel's products, before its factors, to sums[rows][kPanel]. Every tile of rows goes over a few
    // unpacked groups while they are in the nearest cache.
    static void add_products(const LinearJob& job, const char* panel, float* sums) {
        auto* input = static_cast<const QuantizedGroup*>(job.staged);
        LargeTiles<kTileRows, kLayout.streamed_rows> tiles(job.rows);
        int groups = job.blocks * (kBlock / kGroup), ticks = tiles.count * kPasses<kTileRows> * kSharedTicks;
        for (int first = 0; first < groups; first += kGroupsAtOnce, input += kGroupsAtOnce * job.rows) {
            const char* weights = panel + group_offset(first);
            int count = lesser(kGroupsAtOnce, groups - first);
            UnpackedGroup codes[kGroupsAtOnce];
            for (int group = 0; group < count; ++group) codes[group].unpack(PackedGroup<Traits>{weights + group * kGroupBytes<Traits>});
            Prefetcher ahead{weights + kPrefetchDistance, size_t(kGroupBytes<Traits> + ticks - 1) / ticks};
            tiles.each([&]<int Rows>(int row) {
                ahead = add_tile<Rows>(codes, weights, count, input + row, job.rows, sums + row * kPanel, ahead);
            });
        }
    }

    // The same for one tile of rows and several panels, into sums[streams][Rows][kPanel].
    template <int Rows> __attribute__((noinline)) static void add_streams(const LinearJob& job, Streams streams, float* sums) {
        constexpr int ticks = ticks_for(kGroupBytes<Traits>, kPasses<Rows>);
        auto* input = static_cast<const QuantizedGroup*>(job.staged);
        streams.first += kHeaderBytes;
        for (int group = 0; group < job.blocks * (kBlock / kGroup); ++group, streams.first += kGroupBytes<Traits>, input += Rows)
            ROLLED for (int stream = 0; stream < streams.count; ++stream) {
                Prefetcher ahead{streams.ahead(stream), 64};
                ROLLED for (int first = 0; first < kVectors; first += kWidth<Rows>) {
                    float* corner = sums + stream * Rows * kPanel + first * kLanes;
                    add_group<Rows, ticks>(PackedGroup<Traits>{streams[stream]}, streams[stream], first, input, corner, kPanel, ahead);
                }
            }
    }

    // Applies the columns' factors.
    static INLINE Floats finish(Floats sums, const char* panel, int column) { return sums * load(panel + 4 * column); }

private:
    static constexpr int kTileRows = lesser(kSharingRows, kAccumulators / 3), kGroupsAtOnce = 8;
    static constexpr int kSharedTicks = ticks_for(kGroupBytes<Traits>, 2 * kPasses<kTileRows>);

    // Loads limit this loop before the products do, so the tile's sums stay in registers for all of its groups.
    template <int Rows> __attribute__((noinline)) static Prefetcher
    add_tile(const UnpackedGroup* codes, const char* weights, int groups, const QuantizedGroup* input, int all_rows, float* sums, Prefetcher ahead) {
        constexpr int width = kWidth<Rows> * kLanes;
        ROLLED for (int first = 0; first < kVectors; first += kWidth<Rows>, sums += width) {
            alignas(64) float held[Rows * width];
            UNROLLED for (int at = 0; at < Rows * width; at += kLanes) store(held + at, load(sums + at / width * kPanel + at % width));
            ROLLED for (int group = 0; group < groups; ++group)
                add_group<Rows, kSharedTicks>(codes[group], weights + group * kGroupBytes<Traits>, first, input + group * all_rows, held, width, ahead);
            UNROLLED for (int at = 0; at < Rows * width; at += kLanes) store(sums + at / width * kPanel + at % width, load(held + at));
        }
        return ahead;
    }

    // Adds one group's products, for the vectors from `first` on, to sums[Rows][stride]. It ticks so many times.
    template <int Rows, int Ticks, class Codes> static INLINE void
    add_group(const Codes& codes, const char* group, int first, const QuantizedGroup* input, float* sums, int stride, Prefetcher& ahead) {
        input = opaque(input);
        auto weights = [&](int quad, int v) { return codes.quad(quad, first + v); };
        ProductTile<Rows> tile([&](int r) { return input[r].start; });
        tile.template add<kQuads, Ticks, kSumsInShorts<Traits> ? dot2 : dot4>(weights, input->values, sizeof *input, ahead);
        Floats scales[kWidth<Rows>];
        UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) scales[v] = widen(load<Halves>(group + scale_offset((first + v) * kLanes)));
        UNROLLED for (int r = 0; r < Rows; ++r) {
            Floats step = splat(input[r].scale);
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
                Ints whole = kSumsInShorts<Traits> ? multiplied(tile.totals[r][v], unscaled(v)) : tile.totals[r][v];
                float* sum = sums + r * stride + v * kLanes;
                store(sum, fma(to_floats(whole), scales[v] * step, load(sum)));
            }
        }
    }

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
