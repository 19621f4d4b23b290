// A panel of K-quants times some rows. A superblock of 256 weights has one float factor, and each of its sub-blocks a
// small whole number as its scale:
//
//     weight = factor * scale * code - min_factor * min
//
// Each row is quantised to 8 bits with one step for the whole superblock. So the sums stay exact whole numbers
// for 256 inputs, and no tile shape can change them.
//
// A superblock of a panel is in the order in which it is read: the scales as bytes [sub-blocks / 4][column][4], the
// factors as fp16 [column], eight groups of codes (see bit_planes.h), and any mins with their factors, like the scales.
//
// Besides what codes.h lists, the traits provide:
//   kFileBytes, kSubBlock       the size of a superblock in a file, and the inputs of a sub-block
//   kFactorAt, scale(block, i)  where a file has the factor, and the scale of each sub-block
//   min(block, i)               if the format has mins, whose factor follows the other
#pragma once

#include "products.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kSuperblock = 256, kGroups = kSuperblock / kGroup;

template <class Traits> struct SuperblockPanels {
    using Planes = BitPlanes<Traits::kBits>;
    static constexpr bool kHasMins = requires { Traits::min(nullptr, 0); };
    static constexpr int kSubBlock = Traits::kSubBlock, kSubBlocks = kSuperblock / kSubBlock;
    static constexpr int kCodesAt = (kSubBlocks + 2) * kPanel, kMinsAt = kCodesAt + kGroups * Planes::kBytes;
    static constexpr int kBytes = kMinsAt + kHasMins * kCodesAt;
    // A run is the quads that are added up before their scale is applied.
    static constexpr int kRun = lesser(kQuadsInSum<Traits>, kSubBlock / 4);
    static_assert(kQuads % kRun == 0);

    struct Input {
        int8_t steps[kSuperblock];
        int32_t starts[kSuperblock / 4 / kRun];
        float sums[kHasMins ? kSubBlocks : 1];  // of each sub-block's inputs
        float step;
    };

    static constexpr Layout kLayout{Traits::kName, kSuperblock, Traits::kFileBytes, 0, kBytes / (kSuperblock / kBlock),
                                    kSuperblock, sizeof(Input), kStreamedRows<Traits>};
    static constexpr auto widen_row = nullptr, quantize_row = nullptr;

    static void pack_row(const char* source, int inputs, char* panel, int column) {
        for (int done = 0; done < inputs; done += kSuperblock, source += Traits::kFileBytes, panel += kBytes) {
            UNROLLED for (int group = 0; group < kGroups; ++group)
                Planes::pack(panel + kCodesAt + group * Planes::kBytes, column,
                             [&](int quad) { return Traits::file_quad(source, group * kGroup + 4 * quad); });
            pack_scales(panel, column, source + Traits::kFactorAt, [&](int sub) { return Traits::scale(source, sub); });
            if constexpr (kHasMins)
                pack_scales(panel + kMinsAt, column, source + Traits::kFactorAt + 2, [&](int sub) { return Traits::min(source, sub); });
        }
    }

    static void read_row(const char* panel, int column, int inputs, float* out) {
        for (float* end = out + inputs; out < end; out += kSuperblock, panel += kBytes) {
            for (int group = 0; group < kGroups; ++group)
                read_weights<Traits>(panel + kCodesAt + group * Planes::kBytes, column, out + group * kGroup);
            for (int sub = 0; sub < kSubBlocks; ++sub) {
                float scale = read_scale(panel, column, sub), min = kHasMins ? read_scale(panel + kMinsAt, column, sub) : 0;
                for (float* weight = out + sub * kSubBlock; weight < out + (sub + 1) * kSubBlock; ++weight)
                    *weight = scale * (*weight + kHasMins * Traits::kOffset) - min;
            }
        }
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, const Floats* values) {
        Input& input = static_cast<Input*>(job.staged)[size_t(block) * job.rows + row];
        input.step = round_inputs<Traits>(values, kSuperblock, input.steps);
        for (int run = 0; Traits::kOffset && run < kSuperblock / 4 / kRun; ++run)
            input.starts[run] = start_of<Traits>(input.steps + 4 * kRun * run, kRun);
        for (int sub = 0; kHasMins && sub < kSubBlocks; ++sub)
            input.sums[sub] = input.step * float(sum_of(input.steps + sub * kSubBlock, kSubBlock));
    }

    // Many rows share one unpacked copy of each superblock.
    static void add_products(const LinearJob& job, const char* panel, float* sums) {
        auto* input = static_cast<const Input*>(job.staged);
        LargeTiles<kTileRows, kLayout.streamed_rows> tiles(job.rows);
        int ticks = tiles.count * kGroups * kPasses<kTileRows> * kSharedTicks;
        for (int done = 0; done < job.inputs; done += kSuperblock, panel += kBytes, input += job.rows) {
            Unpacked codes(panel);
            Factors factors(panel);
            Prefetcher ahead{panel + kPrefetchDistance, size_t(kBytes + ticks - 1) / ticks};
            tiles.each([&]<int Rows>(int row) { ahead = add_tile<Rows>(codes, factors, input + row, sums + row * kPanel, ahead); });
        }
    }

    // One tile of rows unpacks the codes as it goes, from several panels in turn.
    template <int Rows> __attribute__((noinline)) static void add_streams(const LinearJob& job, Streams streams, float* sums) {
        constexpr int loops = kGroups * kPasses<Rows>, ticks = ticks_for(kBytes, loops);
        auto* input = static_cast<const Input*>(job.staged);
        for (int done = 0; done < job.inputs; done += kSuperblock, streams.first += kBytes, input += Rows) {
            Ints whole[kStreams][kPasses<Rows>][Rows][kWidth<Rows>];
            ROLLED for (int stream = 0; stream < streams.count; ++stream)
                UNROLLED for (auto& pass : whole[stream]) clear<Rows>(pass);
            ROLLED for (int group = 0; group < kGroups; ++group)
                ROLLED for (int stream = 0; stream < streams.count; ++stream) {
                    Prefetcher ahead{streams.ahead(stream) + group * (kBytes / kGroups), (kBytes + loops * ticks - 1) / (loops * ticks)};
                    ROLLED for (int pass = 0; pass < kPasses<Rows>; ++pass)
                        add_group<Rows, ticks>(Packed{streams[stream]}, group, pass * kWidth<Rows>, input, whole[stream][pass], ahead);
                }
            ROLLED for (int stream = 0; stream < streams.count; ++stream) {
                Factors factors(streams[stream]);
                ROLLED for (int pass = 0; pass < kPasses<Rows>; ++pass)
                    add_whole<Rows>(whole[stream][pass], factors, pass * kWidth<Rows>, input, sums + stream * Rows * kPanel);
            }
        }
    }

    static INLINE Floats finish(Floats sums, const char*, int) { return sums; }

private:
    static constexpr int kTileRows = lesser(kSharingRows, kStreamedRows<Traits>);
    static constexpr int kSharedTicks = ticks_for(kBytes, 2 * kGroups * kPasses<kTileRows>);

    static int scale_offset(int column, unsigned sub) { return 4 * (sub / 4 * kPanel + column) + sub % 4; }
    static int factor_offset(int column) { return kSubBlocks * kPanel + 2 * column; }

    template <class Scale> static INLINE void pack_scales(char* to, int column, const char* factor, Scale scale_of) {
        UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) to[scale_offset(column, sub)] = char(scale_of(sub));
        store(to + factor_offset(column), load<uint16_t>(factor));
    }

    static float read_scale(const char* from, int column, int sub) {
        return widen(Halves{load<uint16_t>(from + factor_offset(column))})[0] * int8_t(from[scale_offset(column, sub)]);
    }

    // One scale or min of each of a vector of columns.
    static INLINE Ints whole_at(const char* from, int column, int sub) {
        return Ints(load<Words>(from + scale_offset(column, sub / 4 * 4)) << (24 - sub % 4 * 8)) >> 24;
    }

    struct Packed {
        const char* superblock;
        INLINE PackedGroup<Traits> group(int index) const { return {superblock + kCodesAt + index * Planes::kBytes}; }
        INLINE Ints scale(int sub, int vector) const { return multiplier(load<Words>(superblock + scale_offset(vector * kLanes, sub))); }
    };

    struct Unpacked {
        UnpackedGroup groups[kGroups];
        Ints scales[kSubBlocks][kVectors];
        INLINE const UnpackedGroup& group(int index) const { return groups[index]; }
        INLINE Ints scale(int sub, int vector) const { return scales[sub][vector]; }

        INLINE explicit Unpacked(const char* superblock) {
            ROLLED for (int v = 0; v < kVectors; ++v)
                UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) scales[sub][v] = Packed{superblock}.scale(sub, v);
            ROLLED for (int index = 0; index < kGroups; ++index) groups[index].unpack(Packed{superblock}.group(index));
        }
    };

    struct Factors {
        Floats own[kVectors];
        Floats shifts[kHasMins ? kSubBlocks : 1][kVectors];  // what the products leave out of each weight

        INLINE explicit Factors(const char* superblock) {
            ROLLED for (int v = 0; v < kVectors; ++v) {
                auto factor = [&](int at) { return widen(load<Halves>(superblock + at + factor_offset(v * kLanes))); };
                own[v] = factor(0);
                Floats of_mins = kHasMins ? -factor(kMinsAt) : Floats{};
                UNROLLED for (int sub = 0; sub < kHasMins * kSubBlocks; ++sub) {
                    shifts[sub][v] = of_mins * to_floats(whole_at(superblock + kMinsAt, v * kLanes, sub));
                    if constexpr (Traits::kOffset != 0)
                        shifts[sub][v] += own[v] * to_floats(whole_at(superblock, v * kLanes, sub) * Traits::kOffset);
                }
            }
        }
    };

    // The whole numbers of one tile over a superblock.
    template <int Rows> using Whole = Ints[Rows][kWidth<Rows>];

    template <int Rows> static INLINE void clear(Whole<Rows>& whole) {
        UNROLLED for (auto& row : whole)
            UNROLLED for (Ints& each : row) each = Ints{};
    }

    template <int Rows> __attribute__((noinline)) static Prefetcher
    add_tile(const Unpacked& codes, const Factors& factors, const Input* input, float* sums, Prefetcher ahead) {
        ROLLED for (int first = 0; first < kVectors; first += kWidth<Rows>) {
            Whole<Rows> whole = {};
            ROLLED for (int group = 0; group < kGroups; ++group) add_group<Rows, kSharedTicks>(codes, group, first, input, whole, ahead);
            add_whole<Rows>(whole, factors, first, input, sums);
        }
        return ahead;
    }

    // Adds one group's products, times their scales, for the vectors from `first` on. It ticks at least so many times.
    template <int Rows, int Ticks, class Codes>
    static INLINE void add_group(const Codes& codes, int group, int first, const Input* input, Whole<Rows>& whole, Prefetcher& ahead) {
        constexpr int runs = kQuads / kRun;
        UNROLLED for (int run = 0; run < runs; ++run) {
            auto weights = [&](int quad, int v) { return codes.group(group).quad(run * kRun + quad, first + v); };
            int at = group * kGroup + 4 * kRun * run;
            ProductTile<Rows> tile([&](int r) { return Traits::kOffset ? input[r].starts[group * runs + run] : 0; });
            tile.template add<kRun, (Ticks + runs - 1) / runs, dot2>(weights, opaque(input->steps + at), sizeof *input, ahead);
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
                Ints scale = codes.scale(unsigned(at) / kSubBlock, first + v);
                UNROLLED for (int r = 0; r < Rows; ++r) whole[r][v] += multiplied(tile.totals[r][v], scale);
            }
        }
    }

    // Turns a tile's whole numbers into floats, and adds them to sums[Rows][kPanel].
    template <int Rows>
    static INLINE void add_whole(const Whole<Rows>& whole, const Factors& factors, int first, const Input* input, float* sums) {
        auto each = [](auto body) {
            UNROLLED for (int r = 0; r < Rows; ++r)
                UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) body(r, v);
        };
        Floats parts[Rows][kWidth<Rows>];
        input = opaque(input), sums += first * kLanes;
        each([&](int r, int v) {
            parts[r][v] = fma(to_floats(whole[r][v]), factors.own[first + v] * input[r].step, load(sums + r * kPanel + v * kLanes));
        });
        ROLLED for (int sub = 0; sub < kHasMins * kSubBlocks; ++sub)
            each([&](int r, int v) { parts[r][v] = fma(factors.shifts[sub][first + v], splat(input[r].sums[sub]), parts[r][v]); });
        each([&](int r, int v) { store(sums + r * kPanel + v * kLanes, parts[r][v]); });
    }
};

}  // namespace
}  // namespace foredraft
